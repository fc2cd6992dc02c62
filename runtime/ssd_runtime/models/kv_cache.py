"""The tensors that hold a model's keys, values and token history, by slot."""

import torch

from ssd_kernels.backend import Backend
from ssd_kernels.operands import TORCH_TYPES, LayerCache
from ssd_runtime.models.shapes import ModelShapes


class KVCache:
    def __init__(self, backend: Backend, shapes: ModelShapes, slots: int) -> None:
        size = (shapes.layers, 2, shapes.attention.kv_heads, slots, shapes.attention.head_dim)
        self._storage = backend.lazy_zeros(size, TORCH_TYPES[backend.numerics.kv])
        self.layers = [LayerCache(layer[0], layer[1]) for layer in self._storage]
        self.planes = self._storage.view(-1, *size[-2:])
        self.history = backend.zeros((slots,), torch.int32)
        """The token in each slot, so that penalties see a row's text just as attention does."""
