"""Random stand-ins for a checkpoint's tensors."""

import zlib

import torch
from torch import Tensor

from ssd_kernels.formats import MIDDLE, ZERO_STEPS, Quantization, ValueType
from ssd_kernels.quantized import Quantized
from ssd_kernels.rounding import round_matrix
from ssd_runtime.models.config import ModelConfig
from ssd_runtime.models.layers.part import Matrix
from ssd_runtime.models.tensor_names import linear_modules

_WINDOWS = 524_287  # a prime above any real row count, so that no two rows of a matrix are equal
_STEP = 200_003


class RandomTensors:
    """Fills each row from a window on one pool of noise: quick, and the same however ranks slice it."""

    def __init__(self, config: ModelConfig) -> None:
        self.config = config
        self._inputs = {f"{name}.weight": each.inputs for name, each in linear_modules(config).items()}
        self._pools: dict[tuple[int, torch.dtype], Tensor] = {}
        self._rounded_pools: dict[tuple[int, ValueType], Quantized] = {}

    def importance(self, matrix: Matrix, columns: range) -> Tensor | None:
        return None

    def read(
        self,
        name: str,
        out: Tensor | Quantized,
        first_row: int = 0,
        first_column: int = 0,
        importance: Tensor | None = None,
    ) -> None:
        filled = out if isinstance(out, Tensor) else out.values
        if filled.dim() == 1:
            filled.fill_(0 if name.endswith(".bias") else 1 - self.config.norm_offset)
            return
        inputs = self._inputs.get(name, self.config.hidden)
        rows = torch.arange(first_row, first_row + len(filled), device="cpu")
        starts = (zlib.crc32(name.encode()) + rows * _STEP) % _WINDOWS + first_column
        if isinstance(out, Tensor):
            pool = self._pool(inputs, out.dtype)
        else:
            rounded, per_byte = self._rounded_pool(inputs, out.form.values), 8 // out.form.bits
            copies = starts % per_byte
            pool, starts = rounded.values.flatten(), copies * rounded.values.shape[1] + starts // per_byte
            out.scales.copy_(rounded.scales[copies])
            if out.zeros is not None:
                out.zeros.fill_(MIDDLE * ZERO_STEPS)
        torch.index_select(pool.unfold(0, filled.shape[1], 1), 0, starts, out=filled)

    def _pool(self, inputs: int, dtype: torch.dtype) -> Tensor:
        """Returns noise scaled so that a linear op keeps its input's variance and stays finite."""
        if (inputs, dtype) not in self._pools:
            generator = torch.Generator().manual_seed(inputs)
            noise = torch.randn(_WINDOWS + inputs, generator=generator, dtype=torch.float32, device="cpu")
            self._pools[inputs, dtype] = (noise * inputs**-0.5).to(dtype)
        return self._pools[inputs, dtype]

    def _rounded_pool(self, inputs: int, values: ValueType) -> Quantized:
        """Returns the pool rounded once, in two rows. The second is one value ahead, for odd nibbles."""
        if (inputs, values) not in self._rounded_pools:
            pool = self._pool(inputs, torch.float32)
            both = torch.stack([pool, pool.roll(-1)])
            self._rounded_pools[inputs, values] = round_matrix(both, Quantization(values))
        return self._rounded_pools[inputs, values]
