"""The frozen file: an engine's spec, what it was tuned for, and the evidence."""

from ssd_runtime.frozen.freezing import freeze
from ssd_runtime.frozen.opening import Opened, open_config
from ssd_runtime.frozen.schema import FORMAT, FrozenConfig
from ssd_runtime.frozen.storage import read_frozen, write_frozen

__all__ = ["FORMAT", "FrozenConfig", "Opened", "freeze", "open_config", "read_frozen", "write_frozen"]
