"""Opens a device and loads a model onto it."""

import errno
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch

from ssd_kernels.backend import Backend
from ssd_kernels.cpu import runnable_tiles
from ssd_kernels.errors import BackendUnavailable
from ssd_kernels.numerics import Numerics
from ssd_kernels.registry import open_backend
from ssd_runtime.checkpoint.loading import load_weights
from ssd_runtime.checkpoint.locate import read_config
from ssd_runtime.errors import EngineError, OutOfMemory
from ssd_runtime.models.forward import LoadedModel
from ssd_runtime.models.rope import rope_tables
from ssd_runtime.placement import Device
from ssd_runtime.policy import MAX_DRAFT_LENGTH
from ssd_runtime.spec import Capacity, EngineSpec, ModelSource, Options, Tiles
from ssd_runtime.steps.rank_group import RankGroup

log = logging.getLogger(__name__)
_BRANCH_REACH = MAX_DRAFT_LENGTH + 1  # branches may run past the last position that a request can use
# Graphs, Triton, NCCL and cuBLAS allocate outside torch's allocator, and have no error type for a failure.
_CUDA_MEMORY = re.compile(r".*(cuda.*out of memory|cuda calloc|cublas_status_alloc_failed).*", re.IGNORECASE)


def open_device(numerics: Numerics, device: Device, options: Options) -> Backend:
    cache_dir = _cache_dir(options)
    try:
        return open_backend(
            numerics, device.name, cores=device.cores, pin=device.pin, cache_dir=cache_dir,
            fast_paths=options.fast_paths,
        )  # fmt: skip
    except BackendUnavailable as error:
        if device.name != "cpu":  # a rank that fell back alone would hang the others
            raise
        log.warning(
            "%s Using the reference back end, which is far slower and may differ at near-ties.", error
        )
        return open_backend(replace(numerics, backend="reference"), device.name)


def with_runnable_tiles(spec: EngineSpec, options: Options) -> EngineSpec:
    """Returns the spec without the cpu tiles that need an instruction set which could not be built."""
    try:
        tables = (runnable_tiles(each, _cache_dir(options)) for each in (spec.tiles.target, spec.tiles.draft))
        return replace(spec, tiles=Tiles(*tables))
    except BackendUnavailable:  # the reference back end takes no tiles
        return spec


def _cache_dir(options: Options) -> Path | None:
    return None if options.cache_dir is None else Path(options.cache_dir).expanduser()


def load_model(
    source: ModelSource, backend: Backend, capacity: Capacity, group: RankGroup | None = None
) -> LoadedModel:
    config = read_config(source)
    peers = group.connect(backend, config.hidden) if group else None  # first: loading can take minutes
    weights = load_weights(source, backend, group.rank if group else 0, group.size if group else 1)
    context, rope = min(config.context, capacity.max_context), config.attention.rope
    if rope.is_stretched(context) and not (group and group.rank):
        message = "%s uses its %s frequencies for long texts on short ones too, as max_context is above %d."
        log.warning(message, source.name, rope.kind, rope.parameters["original_context"])
    ropes = rope_tables(config, context, _BRANCH_REACH, backend.device)
    backend.synchronize()
    return LoadedModel(backend, weights, ropes, config.vocabulary, group, peers)


@contextmanager
def memory_errors(role: str) -> Iterator[None]:
    """Turns each allocator's own failure into OutOfMemory, and a failure to compile into EngineError."""
    try:
        yield
    except BackendUnavailable as error:  # each weight format's kernels are compiled at their first use
        raise EngineError(str(error)) from error
    except (MemoryError, RuntimeError, OSError) as error:
        if (cause := _memory_cause(error)) is None:
            raise
        raise OutOfMemory(
            f"The {role} ran out of memory ({cause}). Free the device, or lower "
            "kv_pages, max_batch or fan_out_budget."
        ) from error


def _memory_cause(error: Exception) -> str | None:
    is_typed = isinstance(error, MemoryError | torch.OutOfMemoryError)
    if is_typed or getattr(error, "errno", None) == errno.ENOMEM:
        return str(error).partition("\n")[0]
    found = None if isinstance(error, EngineError) else _CUDA_MEMORY.search(str(error))
    return found[0] if found else None
