"""The names and shapes of the tensors that a model's checkpoint holds."""

from typing import NamedTuple

from ssd_runtime.models.config import ModelConfig
from ssd_runtime.models.layers.part import Part
from ssd_runtime.models.scheme import FLOATS, Expected

EMBEDDING_MODULE, HEAD_MODULE, LAYERS = "model.embed_tokens", "lm_head", "model.layers."
EMBEDDING, HEAD, FINAL_NORM = f"{EMBEDDING_MODULE}.weight", f"{HEAD_MODULE}.weight", "model.norm.weight"


class Module(NamedTuple):
    """A stored matrix."""

    rows: int
    inputs: int
    biased: bool = False


def layer_prefix(layer: int) -> str:
    return f"{LAYERS}{layer}."


def part_modules(part: Part) -> dict[str, Module]:
    """Returns a part's linear modules, by their names in a layer. A fused one ends with its last block."""
    return {
        block.module: Module(block.first + block.rows, each.shape.inputs, each.biased)
        for matrix in part.matrices(1).values()
        for each in matrix.stored("")
        for block in each.blocks
    }


def linear_modules(config: ModelConfig) -> dict[str, Module]:
    """Returns every linear module, the head included."""
    modules = {HEAD_MODULE: Module(config.vocabulary, config.hidden)}
    by_part = {part: part_modules(part) for part in config.parts}
    for index, spec in enumerate(config.layer_specs):
        modules |= {layer_prefix(index) + name: each for part in spec for name, each in by_part[part].items()}
    return modules


def expected_tensors(config: ModelConfig) -> dict[str, Expected]:
    floats: dict[str, tuple[int, ...]] = {
        EMBEDDING: (config.vocabulary, config.hidden),
        FINAL_NORM: (config.hidden,),
    }
    for index, spec in enumerate(config.layer_specs):
        floats |= {f"{layer_prefix(index)}{name}.weight": (size,) for name, size in spec.norms().items()}
    expected = {name: Expected(FLOATS, shape) for name, shape in floats.items()}
    for module, (rows, inputs, biased) in linear_modules(config).items():
        scheme = config.schemes.get(module)
        parts = scheme.tensors(rows, inputs) if scheme else {"weight": Expected(FLOATS, (rows, inputs))}
        if biased or scheme:  # some quantisers give every module a bias of zeros
            parts["bias"] = Expected(FLOATS, (rows,), required=biased)
        expected |= {f"{module}.{part}": each for part, each in parts.items()}
    if config.tied_embeddings:
        expected[HEAD] = expected[HEAD]._replace(required=False)
    return expected
