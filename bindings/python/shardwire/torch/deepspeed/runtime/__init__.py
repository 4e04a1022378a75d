"""What scripts import from deepspeed.runtime."""

from . import lr_schedules

__all__ = ["lr_schedules"]
