"""Stand-ins for a checkpoint's tensors, for timing a model's true shapes before its weights arrive."""

import zlib

import torch
from torch import Tensor

from ssd_runtime.models.config import ModelConfig
from ssd_runtime.models.tensor_names import tensor_shapes

_WINDOWS = 524_287  # a prime above any real row count, so that no two rows of a matrix are equal
_STEP = 200_003


class RandomTensors:
    """Fills each row from a window on one pool of noise: quick, and the same however ranks slice it."""

    def __init__(self, config: ModelConfig) -> None:
        self.config = config
        self._shapes = tensor_shapes(config)
        self._pools: dict[int, Tensor] = {}

    def read(self, name: str, out: Tensor, first_row: int = 0, first_column: int = 0) -> None:
        if out.dim() == 1:
            out.fill_(0 if name.endswith(".bias") else 1)
            return
        rows = torch.arange(first_row, first_row + len(out), device="cpu")
        starts = (zlib.crc32(name.encode()) + rows * _STEP) % _WINDOWS + first_column
        windows = self._pool(self._shapes[name][1], out.dtype).unfold(0, out.shape[1], 1)
        torch.index_select(windows, 0, starts, out=out)

    def _pool(self, inputs: int, dtype: torch.dtype) -> Tensor:
        """Returns noise scaled so that a linear op keeps its input's variance and stays finite."""
        if inputs not in self._pools:
            generator = torch.Generator().manual_seed(inputs)
            noise = torch.randn(_WINDOWS + inputs, generator=generator, dtype=torch.float32, device="cpu")
            self._pools[inputs] = (noise * inputs**-0.5).to(dtype)
        return self._pools[inputs]
