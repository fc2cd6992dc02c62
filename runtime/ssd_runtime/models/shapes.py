"""The shapes of one rank's ops, and the bytes that they hold and read."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import chain

from ssd_kernels.numerics import BYTES, FloatType, WeightFormat
from ssd_kernels.tiles import AttentionShape, LinearShape, Shape


@dataclass(frozen=True)
class LayerShapes:
    """Iterates over its matrices' shapes, and gives one by the name that its part has for it."""

    attention: AttentionShape
    names: tuple[str, ...]
    matrices: tuple[LinearShape, ...]

    def __iter__(self) -> Iterator[LinearShape]:
        return iter(self.matrices)

    def __getitem__(self, name: str) -> LinearShape:
        return self.matrices[self.names.index(name)]


@dataclass(frozen=True)
class ModelShapes:
    per_layer: tuple[LayerShapes, ...]
    tied_embeddings: bool
    embedding: LinearShape
    head: LinearShape

    @property
    def layers(self) -> int:
        return len(self.per_layer)

    @cached_property
    def layer(self) -> LayerShapes:
        """The shapes that most layers have."""
        return Counter(self.per_layer).most_common(1)[0][0]

    @property
    def attention(self) -> AttentionShape:
        """That of most layers. The others differ at most in their window."""
        return self.layer.attention

    @cached_property
    def attention_calls(self) -> dict[AttentionShape, int]:
        return dict(Counter(layer.attention for layer in self.per_layer))

    @cached_property
    def linear_calls(self) -> dict[LinearShape, int]:
        return dict(Counter(chain([self.head], *self.per_layer)))

    @cached_property
    def calls(self) -> dict[Shape, int]:
        """How often one pass runs each tuned op."""
        return dict(chain(self.attention_calls.items(), self.linear_calls.items()))

    def bytes_read(self, rows: float) -> float:
        """Returns the weights that a pass reads. They grow with its rows only where it has experts."""
        return sum(shape.bytes_read(rows) * calls for shape, calls in self.linear_calls.items())

    @property
    def streamed_bytes(self) -> int:
        """Weights that a pass of one row reads."""
        return round(self.bytes_read(1))

    @property
    def matrices(self) -> list[LinearShape]:
        """Every matrix that is held. A tied embedding is the head."""
        return [*chain(*self.per_layer), self.head, *([] if self.tied_embeddings else [self.embedding])]

    @property
    def layer_formats(self) -> list[WeightFormat]:
        """Those of the layers' matrices, the commonest first. Routers are too small to count."""
        held = (layer[name].format for layer in self.per_layer for name in layer.names if name != "router")
        return [name for name, _ in Counter(held).most_common()]

    def bits_a_weight(self, nbytes: int) -> float:
        """Returns the mean over all matrices, if they take `nbytes`."""
        return 8 * nbytes / sum(each.weights for each in self.matrices)

    @cached_property
    def weight_bytes(self) -> int:
        return sum(each.nbytes for each in self.matrices)

    def kv_bytes_per_token(self, kv: FloatType) -> int:
        """Returns what the pool holds. A windowed layer keeps every position too."""
        return 2 * self.layers * self.attention.kv_heads * self.attention.head_dim * BYTES[kv]

    def kv_bytes_read(self, context: float, kv: FloatType) -> float:
        """Returns what a pass reads for a request with this many tokens."""
        positions = sum(shape.visible(context) * calls for shape, calls in self.attention_calls.items())
        return positions * self.kv_bytes_per_token(kv) / self.layers
