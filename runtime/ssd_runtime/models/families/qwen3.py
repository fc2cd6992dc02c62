"""The dense Qwen3 models. Each query and key head is normalised, and head_dim is free of the hidden size."""

from dataclasses import replace

from ssd_runtime.models.config import ModelConfig
from ssd_runtime.models.families.common import parse_attention, parse_decoder, parse_mlp, with_biases
from ssd_runtime.models.families.qwen2 import DEFAULTS, windowed
from ssd_runtime.models.fields import Fields
from ssd_runtime.models.layers.layer import LayerSpec

ARCHITECTURES = {"qwen3": "Qwen3ForCausalLM"}


def parse(fields: Fields) -> ModelConfig:
    fields = fields.with_defaults(**DEFAULTS, head_dim=128)
    attention, mlp = replace(with_biases(parse_attention(fields), fields), head_norm=True), parse_mlp(fields)
    return parse_decoder(fields, "qwen3", lambda index: LayerSpec(windowed(attention, fields, index), mlp))
