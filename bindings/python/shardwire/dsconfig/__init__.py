"""Reads DeepSpeed's config file. Needs no PyTorch."""

from .config import Batch, Config, read_config
from .document import ConfigError, ConfigWarning

__all__ = ["Batch", "Config", "ConfigError", "ConfigWarning", "read_config"]
