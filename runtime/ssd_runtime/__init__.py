"""The engine that services import. Names load on first use, so that importing this package is instant."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ssd_runtime.errors import EngineError, InputError, Overloaded
from ssd_runtime.outputs import Delta, Output, Stats
from ssd_runtime.sampling_params import SamplingParams

if TYPE_CHECKING:
    from ssd_runtime.async_engine import AsyncEngine
    from ssd_runtime.engine import Engine

__all__ = [
    "AsyncEngine",
    "Delta",
    "Engine",
    "EngineError",
    "InputError",
    "Output",
    "Overloaded",
    "SamplingParams",
    "Stats",
]
_LAZY = {"Engine": "ssd_runtime.engine", "AsyncEngine": "ssd_runtime.async_engine"}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_LAZY[name]), name)
