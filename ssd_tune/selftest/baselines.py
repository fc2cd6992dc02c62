"""Times torch's own kernels as `ShapeBench` times ours: captured, and on operands that are not in cache."""

import math
import statistics
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from ssd_kernels.backend import Backend
from ssd_kernels.profiling.timing import time_step, uncached_bytes
from ssd_kernels.tiles import AttentionShape, LinearShape

_ATTENTION_KERNELS = (SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION)
_SAMPLES = 9


class Baselines:
    def __init__(self, backend: Backend, cold_bytes: int | None) -> None:
        self._backend, self._cold_bytes = backend, cold_bytes or uncached_bytes(backend)

    def product(self, shape: LinearShape, rows: int) -> float:
        """Returns the seconds of `torch.mm` alone, which leaves a gated shape's SwiGLU undone."""
        x, out = self._normal(rows, shape.inputs), self._normal(rows, shape.weight_rows)
        weights = self._copies(shape.weight_rows, shape.inputs)
        return self._seconds([partial(torch.mm, x, weight.T, out=out) for weight in weights])

    def attention(self, shape: AttentionShape, rows: int, context: int) -> tuple[float, str]:
        """Returns the seconds and the name of torch's fastest kernel, on keys that are not paged.

        Only a whole context is masked. Fewer rows see every key, since a mask would rule out kernels.
        """
        caches = self._copies(2, 1, shape.kv_heads, context, shape.head_dim)
        queries, causal = self._normal(1, shape.heads, rows, shape.head_dim), rows == context
        forms = [queries] if causal else [queries, queries.view(1, shape.kv_heads, -1, shape.head_dim)]

        def attend(kernel: SDPBackend, form: Tensor, cache: Tensor) -> None:
            grouped = form.shape[1] != shape.kv_heads
            with sdpa_kernel(kernel):
                scaled_dot_product_attention(form, cache[0], cache[1], is_causal=causal, enable_gqa=grouped)

        times = []
        for kernel in _ATTENTION_KERNELS:
            for form in forms:
                calls = [partial(attend, kernel, form, cache) for cache in caches]
                # torch warns and raises if it lacks this kernel for the device or the shape.
                with suppress(RuntimeError), warnings.catch_warnings(action="ignore"):
                    times.append((self._seconds(calls), kernel.name.lower()))
        return min(times)

    def _normal(self, *size: int) -> Tensor:
        return torch.randn(size, dtype=self._backend.buffer_type, device=self._backend.device)

    def _copies(self, *size: int) -> list[Tensor]:
        nbytes = math.prod(size) * self._backend.buffer_type.itemsize
        return [self._normal(*size) for _ in range(math.ceil(self._cold_bytes / nbytes))]

    def _seconds(self, calls: Sequence[Callable[[], object]]) -> float:
        def run_all() -> None:
            for call in calls:
                call()

        step = self._backend.capture(partial(self._backend.call_torch, run_all))
        step()
        return statistics.median(time_step(self._backend, step) for _ in range(_SAMPLES)) / len(calls)
