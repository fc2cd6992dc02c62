"""Llama 3.x, and models that borrow its architecture, such as SmolLM2."""

from dataclasses import replace

from ssd_runtime.models.config import ModelConfig
from ssd_runtime.models.families.common import parse_attention, parse_decoder, parse_mlp, with_biases
from ssd_runtime.models.fields import Fields
from ssd_runtime.models.layers.layer import LayerSpec

ARCHITECTURES = {"llama": "LlamaForCausalLM"}


def parse(fields: Fields) -> ModelConfig:
    fields = fields.with_defaults(max_position_embeddings=2048)
    attention = with_biases(parse_attention(fields), fields)
    mlp = replace(parse_mlp(fields), bias=fields.flag("mlp_bias"))
    return parse_decoder(fields, "llama", lambda _: LayerSpec(attention, mlp))
