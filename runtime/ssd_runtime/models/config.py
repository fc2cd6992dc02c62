"""A model's layers and dimensions, and what follows from them without its weights."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from itertools import chain

from ssd_kernels.formats import GROUP_UNIT, quantization_of
from ssd_kernels.numerics import FloatType, WeightFormat
from ssd_kernels.tiles import LinearShape
from ssd_runtime.models.layers.attention import Attention
from ssd_runtime.models.layers.layer import LayerSpec
from ssd_runtime.models.layers.part import Buffer, Matrix, Part
from ssd_runtime.models.scheme import Scheme, whole_row
from ssd_runtime.models.shapes import LayerShapes, ModelShapes


@dataclass(frozen=True)
class ModelConfig:
    family: str
    layer_specs: tuple[LayerSpec, ...]
    """All have the same hidden size, heads and head_dim."""
    vocabulary: int
    context: int
    norm_eps: float
    dtype: FloatType
    tied_embeddings: bool = False
    end_tokens: tuple[int, ...] = ()
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    """Of each part's output."""
    logit_scale: float = 1.0
    norm_offset: float = 0.0
    """Added to the stored weights of every norm."""
    aliases: tuple[tuple[str, str], ...] = ()
    """Other spellings in the names of tensors, each with the usual one."""
    formats: Mapping[str, WeightFormat] = field(default_factory=dict)
    """By matrix: "embedding", "head", a part's name for one, or one layer's, as "3.down". Else `dtype`."""
    quant_method: str | None = None
    """Of a checkpoint that is stored quantised."""
    schemes: Mapping[str, Scheme] = field(default_factory=dict, repr=False)
    """How the checkpoint stores its quantised modules, by their names."""

    @property
    def layers(self) -> int:
        return len(self.layer_specs)

    @property
    def attention(self) -> Attention:
        """That of the first layer."""
        return self.layer_specs[0].attention

    @property
    def hidden(self) -> int:
        return self.attention.hidden

    @property
    def heads(self) -> int:
        return self.attention.heads

    @property
    def kv_heads(self) -> int:
        return self.attention.kv_heads

    @property
    def head_dim(self) -> int:
        return self.attention.head_dim

    @property
    def intermediate(self) -> int:
        """The width of the first layer's MLP, or of each of its experts."""
        return self.layer_specs[0].mlp.width

    @cached_property
    def parts(self) -> tuple[Part, ...]:
        """Each different part of a layer, once."""
        return tuple(dict.fromkeys(chain(*self.layer_specs)))

    def buffers(self, ranks: int) -> tuple[Buffer, ...]:
        return tuple(dict.fromkeys(each for part in self.parts for each in part.buffers(ranks)))

    def usual_name(self, name: str) -> str:
        for other, usual in self.aliases:
            name = name.replace(other, usual)
        return name

    def splits_over(self, ranks: int) -> bool:
        """Tells whether the model divides among `ranks`. With fewer KV heads than ranks, each is copied."""
        return self._divides(ranks) and not self.cut_problem(ranks)

    def cut_problem(self, ranks: int) -> str | None:
        """Says why a model that divides among `ranks` cannot have its stored matrices cut there."""
        if not self._divides(ranks) or not self.schemes:
            return None
        for index, spec in enumerate(self.layer_specs):
            for name, matrix in spec.matrices(ranks).items():
                if _cut_format(held := self.format_of(name, index), matrix, ranks) is None:
                    return (
                        f"each rank would get {matrix.shape.inputs} inputs of the {name} projection, which "
                        f"cuts the groups or bytes of its format, {held}"
                    )
        return None

    def _divides(self, ranks: int) -> bool:
        return all(part.divides(ranks) for part in self.parts)

    def rounded(self, layers: WeightFormat, vocabulary: WeightFormat) -> "ModelConfig":
        """Returns the config with its layers in one format, and its embedding and head in another."""
        large = (
            name for part in self.parts for name, each in part.matrices(1).items() if each.split != "none"
        )
        formats = dict.fromkeys(large, layers) | dict.fromkeys(("embedding", "head"), vocabulary)
        return replace(self, formats=formats)

    def format_of(self, matrix: str, layer: int | None = None) -> WeightFormat:
        return self.formats.get(f"{layer}.{matrix}") or self.formats.get(matrix, self.dtype)

    def shapes(self, ranks: int = 1) -> ModelShapes:
        """Returns the shapes of one rank's ops. Its share of the vocabulary is rounded up and zero-padded."""
        matrices = {spec: spec.matrices(ranks) for spec in set(self.layer_specs)}

        @cache
        def layer(spec: LayerSpec, *formats: WeightFormat) -> LayerShapes:
            # A model that is rounded as it loads has no groups yet.
            shapes = (
                replace(each.shape, format=(self.schemes and _cut_format(name, each, ranks)) or name)
                for each, name in zip(matrices[spec].values(), formats, strict=True)
            )
            return LayerShapes(spec.attention.shape(ranks), tuple(matrices[spec]), tuple(shapes))

        per_layer = tuple(
            layer(spec, *(self.format_of(name, index) for name in matrices[spec]))
            for index, spec in enumerate(self.layer_specs)
        )
        head = LinearShape(self.hidden, math.ceil(self.vocabulary / ranks), self.format_of("head"))
        embedding = head if self.tied_embeddings else replace(head, format=self.format_of("embedding"))
        return ModelShapes(per_layer, self.tied_embeddings, embedding, head)


def _cut_format(name: WeightFormat, matrix: Matrix, ranks: int) -> WeightFormat | None:
    """Returns the format of a rank's share of a stored matrix, with smaller groups if need be, or None."""
    form, share = quantization_of(name), matrix.shape.inputs
    if form is None or ranks == 1 or matrix.split != "inputs":
        return name
    group = form.group and (whole_row(share) if form.group >= share * ranks else math.gcd(form.group, share))
    return None if group % GROUP_UNIT or share * form.bits % 8 else replace(form, group=group).name
