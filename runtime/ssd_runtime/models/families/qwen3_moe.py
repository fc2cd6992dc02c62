"""Qwen3's mixtures of experts. Some layers may be dense."""

from dataclasses import replace

from ssd_runtime.models.config import ModelConfig
from ssd_runtime.models.families.common import (
    parse_attention,
    parse_decoder,
    parse_experts,
    parse_mlp,
    parse_window,
    with_biases,
)
from ssd_runtime.models.fields import Fields
from ssd_runtime.models.layers.layer import LayerSpec

ARCHITECTURES = {"qwen3_moe": "Qwen3MoeForCausalLM"}


def parse(fields: Fields) -> ModelConfig:
    fields = fields.with_defaults(
        max_position_embeddings=32768, num_key_value_heads=4, sliding_window=4096,
        num_local_experts=128, num_experts_per_tok=8, moe_intermediate_size=768,
    )  # fmt: skip
    window = parse_window(fields) if fields.flag("use_sliding_window") else 0
    attention = replace(with_biases(parse_attention(fields), fields), head_norm=True, window=window)
    experts = replace(parse_experts(fields, "moe_intermediate_size"), normalise=fields.flag("norm_topk_prob"))
    dense, step = fields.numbers("mlp_only_layers"), fields.count("decoder_sparse_step", 1)

    def layer(index: int) -> LayerSpec:
        return LayerSpec(attention, parse_mlp(fields) if index in dense or (index + 1) % step else experts)

    return parse_decoder(fields, "qwen3_moe", layer)
