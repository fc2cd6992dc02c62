"""The keys of config.json that families share. A default is the one that transformers uses."""

from collections.abc import Callable
from dataclasses import replace

from ssd_kernels.numerics import FloatType
from ssd_kernels.tiles import MAX_ACTIVE_EXPERTS, MAX_EXPERTS, Activation
from ssd_runtime.models.config import ModelConfig
from ssd_runtime.models.families.rope_scaling import USUAL_KEYS, RopeKeys, parse_rope
from ssd_runtime.models.fields import Fields
from ssd_runtime.models.layers.attention import Attention
from ssd_runtime.models.layers.experts import Experts
from ssd_runtime.models.layers.layer import LayerSpec
from ssd_runtime.models.layers.mlp import Mlp

MAX_LAYERS = 4096
_FLOAT_TYPES: dict[str, FloatType] = {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16"}
_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_pytorch_tanh": "gelu",
    "gelu_new": "gelu",
}
_FULL, _SLIDING = "full_attention", "sliding_attention"


def parse_decoder(fields: Fields, family: str, layer: Callable[[int], LayerSpec]) -> ModelConfig:
    """Parses what lies around the layers. `layer` gives each layer by its index."""
    if fields.flag("rope_interleaved"):
        raise fields.unsupported("interleaved RoPE (rope_interleaved)")
    if kind := next((each for each in fields.names("layer_types") if each not in (_FULL, _SLIDING)), None):
        raise fields.unsupported(f"layers of type {kind!r} (layer_types)")
    specs = [layer(index) for index in range(_at_most(fields, "num_hidden_layers", MAX_LAYERS))]
    rope, context = specs[0].attention.rope, fields.count("max_position_embeddings")
    if rope.kind in ("yarn", "dynamic"):  # users add these and leave max_position_embeddings alone
        context = max(context, int(rope.parameters["original_context"] * rope.parameters["factor"]))
    vocabulary = fields.count("vocab_size")
    return ModelConfig(
        family=family,
        layer_specs=tuple(
            LayerSpec(replace(attention, window=0) if attention.window >= context else attention, mlp)
            for attention, mlp in specs
        ),
        vocabulary=vocabulary,
        context=context,
        norm_eps=fields.positive("rms_norm_eps", 1e-6),
        dtype=_float_type(fields),
        tied_embeddings=fields.flag("tie_word_embeddings"),
        end_tokens=fields.token_ids("eos_token_id", vocabulary),
    )


def parse_attention(fields: Fields, keys: RopeKeys = USUAL_KEYS) -> Attention:
    """Parses attention over the whole text, with no biases."""
    hidden, heads = fields.count("hidden_size"), fields.count("num_attention_heads")
    kv_heads = fields.count("num_key_value_heads", heads)
    if heads % kv_heads:
        raise fields.wrong("num_key_value_heads", f"a divisor of num_attention_heads ({heads})")
    head_dim = fields.count("head_dim", hidden // heads)
    if head_dim % 2:
        raise fields.unsupported(f"an odd head_dim ({head_dim})")
    rope = parse_rope(fields, head_dim, keys)
    return Attention(hidden=hidden, heads=heads, kv_heads=kv_heads, head_dim=head_dim, rope=rope)


def with_biases(attention: Attention, fields: Fields) -> Attention:
    bias = fields.flag("attention_bias")
    return replace(attention, qkv_bias=bias, output_bias=bias)


def parse_window(fields: Fields) -> int:
    """Returns the sliding window, or 0 if it is null."""
    return fields.count("sliding_window", 0, low=0)


def slides(fields: Fields, index: int, default: bool) -> bool:
    """Tells whether a layer has the window, by layer_types if that is given."""
    if not (kinds := fields.names("layer_types")):
        return default
    if len(kinds) != fields.count("num_hidden_layers"):
        raise fields.wrong("layer_types", "a list with one name for each of num_hidden_layers")
    return kinds[index] == _SLIDING


def parse_mlp(fields: Fields, width: str = "intermediate_size", activation: str = "hidden_act") -> Mlp:
    """Parses a gated MLP. The keywords are its keys."""
    if (name := fields.text(activation, "silu")) not in _ACTIVATIONS:
        raise fields.unsupported(f"the activation {name!r} ({activation})")
    return Mlp(hidden=fields.count("hidden_size"), width=fields.count(width), activation=_ACTIVATIONS[name])


def parse_experts(fields: Fields, width: str = "intermediate_size") -> Experts:
    key = next((key for key in ("num_experts", "num_local_experts") if fields.has(key)), "num_local_experts")
    count, each = _at_most(fields, key, MAX_EXPERTS), parse_mlp(fields, width)
    active = _at_most(fields, "num_experts_per_tok", min(count, MAX_ACTIVE_EXPERTS))
    return Experts(
        hidden=each.hidden, width=each.width, activation=each.activation, count=count, active=active
    )


def _at_most(fields: Fields, key: str, most: int) -> int:
    if (count := fields.count(key)) > most:
        raise fields.wrong(key, f"at most {most}")
    return count


def _float_type(fields: Fields) -> FloatType:
    name = fields.text("dtype" if fields.has("dtype") else "torch_dtype", "float32").removeprefix("torch.")
    if name not in _FLOAT_TYPES:
        raise fields.unsupported(
            f"weights of type {name!r}", "Use the model's bf16, fp16 or fp32 checkpoint."
        )
    return _FLOAT_TYPES[name]
