"""The part of a model's fingerprint that comes from its config."""

from ssd_runtime.models.config import ModelConfig
from ssd_runtime.models.layers.attention import Attention, Rope
from ssd_runtime.models.layers.experts import Experts
from ssd_runtime.models.layers.mlp import Mlp


def arithmetic(c: ModelConfig) -> list[object]:
    """Returns the values to hash. Frozen files hold the hash, so a feature adds some only if it is used."""

    def rope_of(rope: Rope) -> object:
        plain = rope.kind == "dynamic"  # which changes nothing in the original context
        return (
            (rope.theta, "default", []) if plain else (rope.theta, rope.kind, sorted(rope.parameters.items()))
        )

    def unusual(attention: Attention, mlp: Mlp) -> dict[str, object]:
        return {
            "window": attention.window,
            "scale": attention.scale,
            "rope": attention.rope != first.rope and rope_of(attention.rope),
            "partial": attention.rope.fraction != 1 and attention.rotated,
            "gelu": mlp.activation == "gelu",
            "experts": isinstance(mlp, Experts) and (mlp.count, mlp.active, mlp.width, mlp.normalise),
        }

    first = c.attention
    sizes = (c.layers, c.hidden, c.intermediate, c.heads, c.kv_heads, c.head_dim, c.vocabulary)
    scales = {"embedding": c.embedding_scale, "residual": c.residual_scale, "logit": c.logit_scale}
    return [
        *(c.family, sizes, c.norm_eps, rope_of(first.rope)),
        *((name, scale) for name, scale in scales.items() if scale != 1),
        *((n, *each) for n, spec in enumerate(c.layer_specs) for each in unusual(*spec).items() if each[1]),
    ]
