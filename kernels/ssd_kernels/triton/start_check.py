"""Checks that a GPU runs the kernels rightly, and that each fast path gives the plain path's bits."""

import logging
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import closing
from functools import partial

import torch
from torch import Tensor

from ssd_kernels.backend import Backend
from ssd_kernels.errors import BackendUnavailable
from ssd_kernels.numerics import Numerics
from ssd_kernels.operands import BatchLayout, LayerCache, Weight
from ssd_kernels.reference import ReferenceBackend
from ssd_kernels.tiles import AttentionShape, LinearShape
from ssd_kernels.triton.backend import TritonBackend
from ssd_kernels.triton.fast_paths import NEWER_ASSEMBLER
from ssd_kernels.triton.launcher import Launcher

log = logging.getLogger(__name__)
DEADLINE = 90.0
"""Seconds for each path, compiling included."""
_HEADS, _KEYS, _ROWS, _LAYERS, _REPLAYS = AttentionShape(8, 2, 128), 208, 8, 8, 8
_NUMERICS = Numerics("triton", "bf16", "bf16")
_TOLERANCE = 0.05  # other orders of the same sums differ by less than a tenth of this

Opener = Callable[[Sequence[str]], Launcher]


def working_paths(open_launcher: Opener, offered: Sequence[str]) -> tuple[str, ...]:
    """Returns the offered paths that pass, each on top of those before it. Warns of the others."""
    paths: tuple[str, ...] = ()
    try:
        defined = _run_layers(ReferenceBackend(_NUMERICS), replays=1)
        expected = _within_deadline(open_launcher, paths)
        if NEWER_ASSEMBLER in offered and not _is_near(expected, defined):  # the fault that it is there for
            paths = (NEWER_ASSEMBLER,)
            expected = _within_deadline(open_launcher, paths)
        if not _is_near(expected, defined):
            raise ArithmeticError("their results are not the reference's")
    except (BackendUnavailable, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise BackendUnavailable(
            f"The GPU cannot build or run the triton back end's kernels ({_cause(error)}). Check that "
            "Triton's cache folder can be written, that a C compiler and Python's headers are installed, and "
            "that the driver supports this build of torch."
        ) from error
    for path in offered:
        if path in paths:
            continue
        try:
            same = torch.equal(_within_deadline(open_launcher, (*paths, path)), expected)
            fault = None if same else "its results differ from the plain path's"
        except Exception as error:
            fault = _cause(error)
        if fault:
            log.warning(
                "The fast path %s failed its check (%s). Using the plain path. If the engine now fails, load "
                "it with fast_paths=false.",
                path,
                fault,
            )
        else:
            paths += (path,)
    return paths


def _is_near(found: Tensor, expected: Tensor) -> bool:
    return bool((found[: len(expected)] - expected).norm() <= _TOLERANCE * expected.norm())


def _cause(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[-300:]}"


def _within_deadline(open_launcher: Opener, paths: Sequence[str]) -> Tensor:
    """Runs the layers on a thread and a stream of their own, which are left behind if they hang."""
    result: Future[Tensor] = Future()

    def run() -> None:
        try:
            with closing(TritonBackend(_NUMERICS, open_launcher(paths))) as backend:
                backend.claim_thread()
                states = _run_layers(backend, _REPLAYS)
            result.set_result(states)
        except Exception as error:
            result.set_exception(error)

    thread = threading.Thread(target=run, name="ssd-start-check", daemon=True)
    thread.start()
    thread.join(DEADLINE)
    if not result.done():
        raise TimeoutError(f"no result after {DEADLINE:g} s")
    return result.result()


def _run_layers(backend: Backend, replays: int) -> Tensor:
    """Replays attention layers, in which each kernel reads the one before, on new inputs every time."""
    generator, zeros, hidden = torch.Generator().manual_seed(0), backend.zeros, _HEADS.heads * _HEADS.head_dim

    def normal(*size: int) -> Tensor:
        return torch.randn(size, generator=generator, dtype=torch.float32, device="cpu")

    def packed(outputs: int) -> Weight:
        return backend.pack(LinearShape(hidden, outputs, "bf16"), normal(outputs, hidden) * hidden**-0.5)

    into, back = packed(hidden + 2 * _HEADS.kv_heads * _HEADS.head_dim), packed(hidden)
    pool = normal(2, _HEADS.kv_heads, _KEYS, _HEADS.head_dim)
    cache = LayerCache(*zeros(pool.shape, torch.bfloat16).copy_(pool))
    cache.values.mul_(8)  # a mean of many values would hardly move the residual
    positions, pages = (
        torch.arange(*span, dtype=torch.int32, device=backend.device)
        for span in ((_KEYS - _ROWS, _KEYS), (_KEYS // 16,))
    )
    layout = BatchLayout(_ROWS, positions, pages[None], page_size=16)
    rope, gain = zeros((_KEYS, _HEADS.head_dim), torch.float32), zeros((hidden,), torch.float32).fill_(1)
    rope.copy_(normal(*rope.shape).sign() * 0.5**0.5)
    part, residual = (zeros((_ROWS, hidden), torch.float32) for _ in range(2))
    x, qkv = (zeros((_ROWS, size), backend.buffer_type) for size in (hidden, into.shape.outputs))

    def step() -> None:
        tile = partial(backend.default_tile, rows=_ROWS)
        for layer in range(_LAYERS):
            backend.add_rms_norm(part[None], residual, gain, 1e-5, x, first=layer == 0)
            backend.linear_rope(x, into, qkv, tile(into.shape), _HEADS, layout, rope, cache)
            backend.attention(_HEADS, qkv[:, :hidden], layout, cache, x, tile(_HEADS))
            backend.linear(x, back, part, tile(back.shape))

    replay, states = backend.capture(step), []
    for _ in range(replays):
        part.copy_(normal(_ROWS, hidden))
        replay()
        states.append(residual.to("cpu", copy=True))
    return torch.stack(states)
