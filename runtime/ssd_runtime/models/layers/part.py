"""What a part of a layer tells the loader, the planner and the forward pass."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal, NamedTuple

from ssd_kernels.tiles import ExpertsShape, LinearShape

if TYPE_CHECKING:
    from torch import Tensor

    from ssd_runtime.models.layers.ops import LayerOps

UNSET = "fp32"
"""The format of a part's shapes. The model's config replaces it."""


class Block(NamedTuple):
    """Consecutive rows of a stored matrix. In an expert's `module`, {} stands for its number."""

    module: str
    rows: int
    first: int = 0
    unit: int = 1
    """Rows that stay on one rank, such as a head. With fewer units than ranks, each is copied."""

    def share(self, rank: int = 0, ranks: int = 1) -> range:
        units = self.rows // self.unit
        start = self.first + rank * units // ranks * self.unit
        return range(start, start + max(1, units // ranks) * self.unit)


@dataclass(frozen=True)
class Matrix:
    """The weight of one op, and where a checkpoint stores it."""

    shape: LinearShape
    """On one rank."""
    blocks: tuple[Block, ...]
    split: Literal["outputs", "inputs", "none"]
    """Which side the ranks divide. A matrix that is not divided is small, and is never rounded."""
    biased: bool = False
    made_by: tuple[Block, ...] = ()
    """Blocks whose row i makes input i, by which rounding judges that input."""
    order: tuple[int, ...] = ()
    """The stored row that each row takes, if they are not in the stored order."""

    def stored(self, prefix: str) -> Iterator[Matrix]:
        """Yields the matrix, or each expert's, with its modules' whole names."""

        def named(blocks: tuple[Block, ...], expert: int) -> tuple[Block, ...]:
            return tuple(Block(prefix + module.format(expert), *rest) for module, *rest in blocks)

        shape = self.shape
        count, each = (shape.experts, shape.expert) if isinstance(shape, ExpertsShape) else (1, shape)
        for index in range(count):
            yield replace(
                self, shape=each, blocks=named(self.blocks, index), made_by=named(self.made_by, index)
            )


class Buffer(NamedTuple):
    """Values between two ops: `lines` of `width` for each row of a step."""

    name: str
    width: int
    lines: int = 1
    is_fp32: bool = False


@dataclass(frozen=True, kw_only=True)
class Part(ABC):
    """Attention or an MLP. It reads the normalised residual stream, and its output is added to it."""

    hidden: int
    norm: str
    """The module that normalises its input."""
    post_norm: str | None = None
    """A module that normalises its output."""

    def norms(self) -> dict[str, int]:
        """Returns the size of each norm's weight, by its module."""
        return dict.fromkeys(filter(None, (self.norm, self.post_norm)), self.hidden)

    @abstractmethod
    def divides(self, ranks: int) -> bool: ...

    @abstractmethod
    def matrices(self, ranks: int) -> dict[str, Matrix]: ...

    @abstractmethod
    def buffers(self, ranks: int) -> tuple[Buffer, ...]: ...

    @abstractmethod
    def run(self, ops: LayerOps, x: Tensor, out: Tensor) -> None:
        """Sets `out` (fp32) to this rank's share of the output for `x`. Both are [rows, hidden]."""
