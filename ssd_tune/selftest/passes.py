"""The small model, loaded in this process so that single passes can be compared."""

import torch
from torch import Tensor

from ssd_kernels.backend import Backend
from ssd_runtime.models.forward import Model
from ssd_runtime.models.kv_cache import KVCache
from ssd_runtime.spec import ModelSource
from ssd_runtime.steps.loading import load_model
from ssd_tune.selftest.scope import CAPACITY

MOST_ROWS = 160


def open_model(source: ModelSource, backend: Backend) -> Model:
    loaded = load_model(source, backend, CAPACITY)
    cache = KVCache(backend, loaded.weights.shapes, CAPACITY.kv_pages * CAPACITY.page_size)
    return Model(loaded, cache, {}, MOST_ROWS, MOST_ROWS)


def differing_bits(found: Tensor, expected: Tensor) -> int:
    """Returns how many values are not exactly equal. A NaN counts as different."""
    return int(torch.ne(found, expected).sum())
