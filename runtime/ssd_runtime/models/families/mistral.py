"""Mistral 7B, Nemo, Small and Ministral: Llama's arithmetic, with a sliding window unless it is null."""

from dataclasses import replace

from ssd_runtime.models.config import ModelConfig
from ssd_runtime.models.families.common import parse_attention, parse_decoder, parse_mlp, parse_window, slides
from ssd_runtime.models.fields import Fields
from ssd_runtime.models.layers.layer import LayerSpec

ARCHITECTURES = {"mistral": "MistralForCausalLM", "ministral": "MinistralForCausalLM"}


def parse(fields: Fields) -> ModelConfig:
    fields = fields.with_defaults(max_position_embeddings=131072, num_key_value_heads=8, sliding_window=4096)
    full, mlp = parse_attention(fields), parse_mlp(fields)
    sliding = replace(full, window=parse_window(fields))
    return parse_decoder(
        fields, "mistral", lambda index: LayerSpec(sliding if slides(fields, index, True) else full, mlp)
    )
