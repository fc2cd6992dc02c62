"""Granite's mixtures of experts. Embeddings, scores, each part's output and logits all have a multiplier."""

from dataclasses import replace

from ssd_runtime.models.config import ModelConfig
from ssd_runtime.models.families.common import parse_attention, parse_decoder, parse_experts, with_biases
from ssd_runtime.models.fields import Fields
from ssd_runtime.models.layers.experts import expert_modules
from ssd_runtime.models.layers.layer import LayerSpec

ARCHITECTURES = {"granitemoe": "GraniteMoeForCausalLM"}
_BLOCK = "block_sparse_moe"
_ALIASES = (
    ("input_linear.weight", "experts.gate_up_proj"),
    ("output_linear.weight", "experts.down_proj"),
    ("router.weight", "router.layer.weight"),
)


def parse(fields: Fields) -> ModelConfig:
    fields = fields.with_defaults(max_position_embeddings=2048, num_local_experts=8, num_experts_per_tok=2)
    scale = fields.positive("attention_multiplier", 1)
    attention = replace(with_biases(parse_attention(fields), fields), scale=scale)
    experts = replace(parse_experts(fields), router=f"{_BLOCK}.router.layer", modules=expert_modules(_BLOCK))
    return replace(
        parse_decoder(fields, "granitemoe", lambda _: LayerSpec(attention, experts)),
        embedding_scale=fields.positive("embedding_multiplier", 1),
        residual_scale=fields.positive("residual_multiplier", 1),
        logit_scale=1 / fields.positive("logits_scaling", 1),
        aliases=_ALIASES,
    )
