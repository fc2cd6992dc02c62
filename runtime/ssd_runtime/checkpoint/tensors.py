"""A checkpoint's tensors, read block by block without mapping any file."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ssd_kernels.backend import Backend
from ssd_kernels.operands import TORCH_TYPES
from ssd_kernels.quantized import Quantized
from ssd_runtime.checkpoint.contents import checked_tensors
from ssd_runtime.checkpoint.importance import input_importance
from ssd_runtime.checkpoint.quantized import read_quantized
from ssd_runtime.checkpoint.shards import AGAIN, FLOAT_TYPES, StoredTensor
from ssd_runtime.errors import InputError
from ssd_runtime.models.config import ModelConfig
from ssd_runtime.models.layers.part import Matrix
from ssd_runtime.models.scheme import Bytes
from ssd_runtime.models.tensor_names import EMBEDDING, HEAD, linear_modules

_LARGEST_READ = 2**30
_BLOCK_BYTES = 2**24
_LEAST_CPU_FLOATS, _LEAST_GPU_FLOATS = 2**17, 2**25  # enough weights to keep a device busy


class CheckpointTensors:
    """A checkpoint's tensors, all checked against the config before any is read."""

    def __init__(
        self, name: str, config: ModelConfig, stored: Mapping[str, StoredTensor], backend: Backend
    ) -> None:
        self._name, self._backend, self._modules = name, backend, linear_modules(config)
        self._stored = checked_tensors(name, config, stored)
        if config.tied_embeddings and HEAD in self._stored:
            # Two copies that differ anywhere were trained apart, whatever the config says.
            config = replace(config, tied_embeddings=self._stored[EMBEDDING].equals(self._stored[HEAD]))
        self.config = config
        # The heap keeps several freed blocks of floats, so one is a small share of the model.
        share = sum(each.rows * each.inputs for each in self._modules.values()) // 1024
        self._floats_at_once = max(
            share, _LEAST_CPU_FLOATS if backend.device.type == "cpu" else _LEAST_GPU_FLOATS
        )

    def importance(self, matrix: Matrix, columns: range) -> Tensor | None:
        """Returns how much each of these inputs matters, if the matrix is rounded in a way that asks."""
        form = None if self.config.schemes else matrix.shape.quantization
        return input_importance(matrix, columns, form.group, self._blocks) if form and form.zeros else None

    def read(
        self,
        name: str,
        out: Tensor | Quantized,
        first_row: int = 0,
        first_column: int = 0,
        importance: Tensor | None = None,
    ) -> None:
        """Fills a contiguous vector or matrix with the block that starts at this row and column.

        `name` is the tensor's in a float checkpoint.
        """
        if (module := name.removesuffix(".weight")) in self.config.schemes:
            self._read_quantized(module, out, first_row, first_column)
        elif isinstance(out, Quantized):
            self._round(name, out, first_row, first_column, importance)
        else:
            _read_floats(name, self._stored[name], out, first_row, first_column)

    def _read_quantized(
        self, module: str, out: Tensor | Quantized, first_row: int, first_column: int
    ) -> None:
        scheme, size = self.config.schemes[module], self._modules[module][:2]
        parts = _Parts(self._name, module, self._stored)
        if parts.has("bias") and not self._modules[module].biased and parts.floats("bias").any():
            raise parts.fault("bias", "is not zero, and config.json has no such bias. Correct the file.")
        if isinstance(out, Quantized):
            read_quantized(scheme, parts, size, out, first_row, first_column)
            return
        (rows, columns), inputs = out.shape, size[1]
        held = Quantized.empty(scheme.form(inputs), rows, inputs, "cpu")
        read_quantized(scheme, parts, size, held, first_row, 0)
        step = max(1, self._floats_at_once // inputs)
        for first in range(0, rows, step):
            out[first : first + step] = held[first : first + step].widened()[
                :, first_column : first_column + columns
            ]

    def _round(
        self, name: str, out: Quantized, first_row: int, first_column: int, importance: Tensor | None
    ) -> None:
        rows = range(first_row, first_row + len(out.values))
        columns = range(first_column, first_column + out.inputs)
        filled = 0
        for block in self._blocks(name, rows, columns):
            rounded = self._backend.round(block, out.form, importance)
            into = out[filled : filled + len(block)]
            filled += len(block)
            into.values.copy_(rounded.values)
            into.scales.copy_(rounded.scales)
            if into.zeros is not None and rounded.zeros is not None:
                into.zeros.copy_(rounded.zeros)

    def _blocks(self, name: str, rows: range, columns: range | None) -> Iterator[Tensor]:
        """Yields a float tensor's rows, a few at a time, in one buffer."""
        tensor = self._stored[name]
        columns = columns or range(tensor.shape[1])
        step = min(len(rows), max(1, self._floats_at_once // len(columns)))
        floats = torch.empty(step, len(columns), dtype=TORCH_TYPES[FLOAT_TYPES[tensor.dtype]], device="cpu")
        for first in rows[::step]:
            block = floats[: rows.stop - first]
            _read_floats(name, tensor, block, first, columns.start)
            yield block


@dataclass(frozen=True)
class _Parts:
    """The tensors of one quantised module, as `scheme.Parts` describes."""

    model: str
    module: str
    stored: Mapping[str, StoredTensor]

    def raw(self, part: str, rows: range | None = None, columns: range | None = None) -> Bytes:
        name = f"{self.module}.{part}"
        tensor = self.stored[name]
        height, width = (1, 1, *tensor.shape)[-2:]
        rows, columns, item = rows or range(height), columns or range(width), tensor.size // (height * width)
        out = np.empty((len(rows), len(columns) * item), np.uint8)
        _read_block(name, tensor, out, width * item, rows.start, columns.start * item)
        return out

    def floats(self, part: str) -> NDArray[np.float32]:
        dtype = TORCH_TYPES[FLOAT_TYPES[self.stored[f"{self.module}.{part}"].dtype]]
        return torch.from_numpy(self.raw(part)).view(dtype).float().numpy()

    def has(self, part: str) -> bool:
        return f"{self.module}.{part}" in self.stored

    def fault(self, part: str, problem: str) -> InputError:
        return InputError(f"In the model {self.model}, {self.module}.{part} {problem}")


def _read_floats(name: str, tensor: StoredTensor, out: Tensor, first_row: int, first_column: int) -> None:
    dtype = TORCH_TYPES[FLOAT_TYPES[tensor.dtype]]
    block = out if out.dtype == dtype else torch.empty_like(out, dtype=dtype)
    target = block.view(len(out), -1).view(torch.uint8).numpy()
    _read_block(
        name, tensor, target, tensor.size // tensor.shape[0], first_row, first_column * dtype.itemsize
    )
    if block is not out:
        out.copy_(block)


def _read_block(
    name: str, tensor: StoredTensor, out: Bytes, stride: int, first_row: int, first_byte: int
) -> None:
    """Fills `out`, [rows, bytes], from a tensor whose rows have `stride` bytes."""
    start = tensor.start + first_row * stride + first_byte
    try:
        with tensor.path.open("rb", buffering=0) as file:
            if out.shape[1] == stride:
                _read_fully(file.fileno(), out.reshape(-1).data, start)
            else:
                _read_columns(file.fileno(), out, start, stride)
    except OSError as error:
        raise InputError(f"Cannot read {name} from {tensor.path}: {error}. {AGAIN}") from None


def _read_columns(descriptor: int, out: Bytes, start: int, stride: int) -> None:
    """Reads whole rows in large blocks and keeps a part of each. A read for each row is slow on a network."""
    count, width = min(len(out), max(1, _BLOCK_BYTES // stride)), out.shape[1]
    block = np.empty((count, stride), np.uint8)
    for first in range(0, len(out), count):
        rows = out[first : first + count]
        size = (len(rows) - 1) * stride + width  # the last row may end the file
        _read_fully(descriptor, block.reshape(-1)[:size].data, start + first * stride)
        rows[:] = block[: len(rows), :width]


def _read_fully(descriptor: int, target: memoryview, offset: int) -> None:
    while target:
        count = os.preadv(descriptor, [target[:_LARGEST_READ]], offset)
        if count == 0:
            raise OSError("the file is cut off")
        target, offset = target[count:], offset + count
