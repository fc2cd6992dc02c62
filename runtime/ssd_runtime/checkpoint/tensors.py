"""The sources of a model's tensors: a checkpoint, read without mapping any file, or random stand-ins."""

import os
import zlib
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ssd_kernels.operands import TORCH_TYPES
from ssd_runtime.checkpoint.contents import checked_tensors
from ssd_runtime.checkpoint.shards import AGAIN, FLOAT_TYPES, StoredTensor
from ssd_runtime.errors import InputError
from ssd_runtime.models.config import ModelConfig
from ssd_runtime.models.tensor_names import EMBEDDING, HEAD, tensor_shapes

_LARGEST_READ = 2**30
_BLOCK_BYTES = 2**24
_WINDOWS = 524_287  # a prime above any real row count, so that no two rows of a matrix are equal
_STEP = 200_003


class CheckpointTensors:
    """A checkpoint's tensors, all checked against the config before any is read."""

    def __init__(self, name: str, config: ModelConfig, stored: Mapping[str, StoredTensor]) -> None:
        self._stored = checked_tensors(name, config, stored)
        if config.tied_embeddings and HEAD in stored:
            # Two copies that differ anywhere were trained apart, whatever the config says.
            config = replace(config, tied_embeddings=self._stored[EMBEDDING].equals(stored[HEAD]))
        self.config = config

    def read(self, name: str, out: Tensor, first_row: int = 0, first_column: int = 0) -> None:
        """Fills a contiguous vector or matrix with the tensor's block that starts at this row and column."""
        tensor = self._stored[name]
        dtype = TORCH_TYPES[FLOAT_TYPES[tensor.dtype]]
        block = out if out.dtype == dtype else torch.empty_like(out, dtype=dtype)
        target = block.view(-1).view(torch.uint8).numpy().data
        stride, width = tensor.size // tensor.shape[0], len(target) // len(out)
        start = tensor.start + first_row * stride + first_column * dtype.itemsize
        try:
            with tensor.path.open("rb", buffering=0) as file:
                if width == stride:
                    _read_fully(file.fileno(), target, start)
                else:
                    _read_columns(file.fileno(), np.asarray(target).reshape(-1, width), start, stride)
        except OSError as error:
            raise InputError(f"Cannot read {name} from {tensor.path}: {error}. {AGAIN}") from None
        if block is not out:
            out.copy_(block)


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


def _read_columns(descriptor: int, out: NDArray[np.uint8], start: int, stride: int) -> None:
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
