"""The values that ops take beside plain tensors."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ssd_kernels.tiles import LinearShape

TORCH_TYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Weight:
    """A matrix in one back end's own layout. Only the back end that packed it may read it."""

    shape: LinearShape
    data: Tensor
    bias: Tensor | None = None  # fp32
    scale: Tensor | None = None
    zeros: Tensor | None = None


@dataclass(frozen=True)
class Scratch:
    """Where rows keep the positions that are not in their request's pages: a branch, or a path in a tree.

    Row r finds position p >= `forks[r]` in slot `slots[r, p - forks[r]]`. It has 0 to `stride` such
    positions; with none, it lies wholly in pages. Rows may share slots, and read those that other rows of the
    step write. Entries past a row's own position, and a padding row's fork and entries, may hold anything.
    """

    forks: Tensor  # int32 [rows], contiguous
    slots: Tensor  # int32 [rows, stride], contiguous

    @property
    def stride(self) -> int:
        return self.slots.shape[1]

    @classmethod
    def consecutive(cls, forks: Tensor, first_slot: int, stride: int) -> "Scratch":
        """Gives row r `stride` slots of its own, from `first_slot + r * stride`."""
        end = first_slot + len(forks) * stride
        slots = torch.arange(first_slot, end, dtype=torch.int32, device=forks.device)
        return cls(forks, slots.view(len(forks), stride))


@dataclass(frozen=True)
class Packing:
    """Each row's request, in a step whose requests differ in their number of rows. One may have none."""

    requests: Tensor  # int32 [rows], contiguous: each row's request, also for padding
    starts: Tensor  # int32 [requests + 1], contiguous: request i has rows starts[i] to starts[i + 1]


@dataclass(frozen=True)
class BatchLayout:
    """Where each row of a step stands, and what it may see.

    Row r belongs to request `r // width` and stands at position `positions[r] + offset`. It sees every
    position up to its own. Position p lives in slot `block_tables[request, p // page_size] * page_size +
    p % page_size`, unless `scratch` moves it. A request's rows are in no order. With `packing`, `width` is
    only the most rows, padding included, that a request may have.

    A negative `positions[r]` marks padding, anywhere in the step. Padding writes no slot and reads no table.
    Its activations must stay finite and its tokens inside the vocabulary; their values are not used.
    """

    width: int
    positions: Tensor  # int32 [rows], contiguous
    block_tables: Tensor  # int32 [requests, pages], contiguous
    page_size: int  # any positive number
    offset: int = 0
    scratch: Scratch | None = None
    packing: Packing | None = None

    def request_count(self, rows: int) -> int:
        """Returns how many requests a step of `rows` rows has."""
        return len(self.block_tables) if self.packing else rows // self.width

    def refuse_packing(self, op: str) -> None:
        if self.packing:
            raise ValueError(f"{op} needs the same number of rows for each request, not a packed step")


@dataclass(frozen=True)
class LayerCache:
    keys: Tensor  # [kv_heads, slots, head_dim], contiguous, of the numerics' KV type
    values: Tensor


@dataclass(frozen=True)
class Routing:
    """The experts that a step's rows chose. Row r's j-th choice has the number `r * active + j`.

    All are contiguous. Padding chooses nothing.
    """

    experts: Tensor  # int32 [rows, active]: best first, or -1 for padding
    weights: Tensor  # fp32 [rows, active]: 0 for padding
    choices: Tensor  # int32 [rows * active]: the numbers, by expert and then by row. The rest is not written
    starts: Tensor  # int32 [experts + 1]: expert e has choices[starts[e] : starts[e + 1]]

    def first_rows(self, rows: int) -> "Routing":
        chosen = self.experts[:rows]
        return Routing(chosen, self.weights[:rows], self.choices[: chosen.numel()], self.starts)


@dataclass(frozen=True)
class HeadNorm:
    """RMSNorm over each query head and key head, applied before RoPE."""

    query: Tensor  # fp32 [head_dim]
    key: Tensor
    eps: float
