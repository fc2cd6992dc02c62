"""Mixtral: Mistral's attention, with experts."""

from dataclasses import replace

from ssd_runtime.models.config import ModelConfig
from ssd_runtime.models.families.common import parse_attention, parse_decoder, parse_experts, parse_window
from ssd_runtime.models.fields import Fields
from ssd_runtime.models.layers.experts import expert_modules
from ssd_runtime.models.layers.layer import LayerSpec

ARCHITECTURES = {"mixtral": "MixtralForCausalLM"}
_BLOCK = "block_sparse_moe"


def parse(fields: Fields) -> ModelConfig:
    fields = fields.with_defaults(
        max_position_embeddings=131072, num_key_value_heads=8, rms_norm_eps=1e-5, rope_theta=1e6,
        num_local_experts=8, num_experts_per_tok=2,
    )  # fmt: skip
    attention = replace(parse_attention(fields), window=parse_window(fields))
    modules = expert_modules(_BLOCK, "w1", "w3", "w2")
    experts = replace(parse_experts(fields), router=f"{_BLOCK}.gate", modules=modules)
    config = parse_decoder(fields, "mixtral", lambda _: LayerSpec(attention, experts))
    return replace(config, aliases=((".mlp.", f".{_BLOCK}."),))
