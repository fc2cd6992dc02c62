"""The interpreter checks no bounds, so here every tensor that a kernel sees has a guard on each side."""

import pytest
import torch

from ssd_kernels.numerics import Numerics
from ssd_kernels.registry import open_backend
from support.interpreter import shuffle_programs, skip_wasted_work

GUARD = 1 << 14


class Guards:
    """A stray write changes a guard. A stray read gives NaN, or an index far from any right one."""

    def __init__(self):
        self._margins = []

    def __call__(self, tensor, gap=0):
        """A guarded copy. `gap` puts guards between the rows too."""
        if tensor is None:
            return None
        canary = float("nan") if tensor.is_floating_point() else 101
        *outer, columns = tensor.shape
        size = tensor.numel() // columns * (columns + gap)
        whole = torch.full((size + 2 * GUARD,), canary, dtype=tensor.dtype)
        lines = whole[GUARD:-GUARD].view(*outer, columns + gap)
        self._margins += [whole[:GUARD], whole[-GUARD:], lines[..., columns:]]
        return lines[..., :columns].copy_(tensor)

    def output(self, *shape, dtype=torch.float32, gap=0):
        return self(torch.full(shape, float("nan") if dtype.is_floating_point else -77, dtype=dtype), gap)

    def check(self):
        for margin in self._margins:
            assert (margin.isnan() if margin.is_floating_point() else margin == 101).all(), "a guard changed"


@pytest.fixture(autouse=True)
def shuffled(monkeypatch):
    shuffle_programs(monkeypatch, seed=0)
    skip_wasted_work(monkeypatch)


@pytest.fixture
def guarded():
    torch.manual_seed(0)
    guards = Guards()
    yield guards
    guards.check()


@pytest.fixture
def backends(guarded):
    """`backends("bf16")` is Triton's, with guarded, poisoned, exact-size workspaces; and the oracle."""

    def workspace(name, size, dtype=torch.float32):
        if name == "arrivals":
            counters.append(guarded(torch.zeros(size, dtype=dtype)))
            return counters[-1]
        return guarded.output(size, dtype=dtype)

    def open_both(activations="fp32", kv=None, deterministic=True):
        types = activations, kv or activations, deterministic
        ours = open_backend(Numerics("triton", *types))
        ours.launcher.workspace = workspace
        return ours, open_backend(Numerics("reference", *types))

    counters = []
    yield open_both
    assert not any(counter.any() for counter in counters), "the next launch needs its counters at zero"
