"""DeepSpeed's optimizer classes."""

from . import adam

__all__ = ["adam"]
