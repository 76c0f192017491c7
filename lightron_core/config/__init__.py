"""The typed config, and how a file and its overrides become one."""

from lightron_core.config.loading import parse_config
from lightron_core.config.schema import Config

__all__ = ["Config", "parse_config"]
