"""Typed settings, composed from YAML groups and overrides, for the command line and for Python."""

from ssd_tune.settings.loading import load_group, load_settings
from ssd_tune.settings.model import ModelSettings
from ssd_tune.settings.schema import Duration, Group, Positional

__all__ = ["Duration", "Group", "ModelSettings", "Positional", "load_group", "load_settings"]
