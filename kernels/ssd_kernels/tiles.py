"""The shapes of tunable ops, and the table that holds a tile for each shape and row count."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import ClassVar, Literal, Protocol, TypeVar

from ssd_kernels.formats import Quantization, quantization_of
from ssd_kernels.numerics import BYTES, WeightFormat

TILE_SCHEMA = 1
"""Incremented whenever the name or meaning of a tile parameter changes."""
MAX_EXPERTS, MAX_ACTIVE_EXPERTS = 512, 32


class Slowdown(str):
    """A tile's problem that only costs speed. A search drops such a tile, but a stored one still runs."""


Activation = Literal["silu", "gelu"]
"""A gate's activation. GELU is the approximation by tanh."""
Tile = Mapping[str, int]
TileTable = Mapping[str, Mapping[int, Tile]]
"""Shape key -> row count -> tile. See `find_tile`."""


@dataclass(frozen=True)
class LinearShape:
    """The sizes of a linear op. A gated op holds the gate's weight rows, then the up projection's."""

    op: ClassVar[str] = "linear"
    inputs: int
    outputs: int
    format: WeightFormat
    gated: bool = False
    heads: "AttentionShape | None" = field(default=None, compare=False)
    """Set for the product that gives queries, keys and values, so that a tile is checked as it will run."""
    head_norm: bool = field(default=False, compare=False)
    activation: Activation = "silu"

    @property
    def weight_rows(self) -> int:
        return 2 * self.outputs if self.gated else self.outputs

    @property
    def weights(self) -> int:
        """How many weights are stored."""
        return self.weight_rows * self.inputs

    @property
    def products(self) -> int:
        """How many weights multiply each row."""
        return self.weights

    @property
    def keeps_sums(self) -> bool:
        """Whether a model takes the result in fp32, and not in the back end's buffer type."""
        return not self.gated and self.heads is None

    @property
    def quantization(self) -> Quantization | None:
        return quantization_of(self.format)

    @property
    def nbytes(self) -> int:
        form = self.quantization
        return self.weight_rows * (form.row_bytes(self.inputs) if form else self.inputs * BYTES[self.format])

    def bytes_read(self, rows: float) -> float:
        """Returns how much of the weights a call with this many rows reads."""
        return self.nbytes

    @property
    def key(self) -> str:
        gate = {"silu": "/gated", "gelu": "/gelu"}[self.activation] if self.gated else ""
        return f"{self.op}/{self.format}/{self.inputs}x{self.outputs}{gate}"


@dataclass(frozen=True)
class ExpertsShape(LinearShape):
    """A matrix of these sizes for each of `experts`. A row is multiplied by the `active` that it chose."""

    op: ClassVar[str] = "expert_linear"
    experts: int = 1
    active: int = 1

    @property
    def expert(self) -> LinearShape:
        return LinearShape(self.inputs, self.outputs, self.format, self.gated, activation=self.activation)

    @property
    def weights(self) -> int:
        return self.experts * self.expert.weights

    @property
    def products(self) -> int:
        return self.active * self.expert.weights

    @property
    def nbytes(self) -> int:
        return self.experts * self.expert.nbytes

    def touched(self, rows: float) -> float:
        """Returns how many experts these rows choose on average, if each chooses at random."""
        return float(self.experts * (1 - (1 - self.active / self.experts) ** rows))

    def bytes_read(self, rows: float) -> float:
        return self.touched(rows) * self.expert.nbytes

    @property
    def key(self) -> str:
        return f"{super().key}/{self.active}of{self.experts}"


@dataclass(frozen=True)
class AttentionShape:
    op: ClassVar[str] = "attention"
    heads: int
    kv_heads: int
    head_dim: int
    window: int = 0
    """How many positions a row sees, its own included. 0 is all."""

    def visible(self, context: float) -> float:
        return min(context, self.window) if self.window else context

    @property
    def key(self) -> str:
        window = f"/window{self.window}" if self.window else ""
        return f"attention/{self.heads}x{self.kv_heads}x{self.head_dim}{window}"


Shape = LinearShape | AttentionShape


class _Keyed(Protocol):
    @property
    def key(self) -> str: ...


S = TypeVar("S", bound=_Keyed)


def find_tile(table: TileTable, shape: S, rows: int, default: Callable[[S, int], Tile]) -> Tile | None:
    """Returns the table's tile for `rows`, or None for the default.

    An unlisted count takes the tile of the next listed one, if that is under twice as large and has the same
    default. A tile for many more rows would mostly compute padding.
    """
    by_rows = table.get(shape.key, {})
    near = min((count for count in by_rows if rows <= count < 2 * rows), default=None)
    return by_rows[near] if near and default(shape, near) == default(shape, rows) else None
