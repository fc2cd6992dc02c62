"""Makes Triton's cache keys equal in every process, so that one can compile for another."""

import pkgutil
from importlib import import_module

from triton.runtime.jit import JITFunction

from ssd_kernels.triton import programs


def hash_sources() -> None:
    """Hashes every kernel's source, in a fixed order, before the process compiles any.

    Triton adds a callee's constants to its caller's hash only if the callee was hashed before. So a kernel's
    key would depend on which kernels had run.
    """
    for name in sorted(module.name for module in pkgutil.iter_modules(programs.__path__)):
        for value in vars(import_module(f"{programs.__name__}.{name}")).values():
            if isinstance(value, JITFunction):
                hash(value.cache_key)
