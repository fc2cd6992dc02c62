"""Qwen2 and Qwen2.5. Queries, keys and values always have biases, which no config key announces."""

from dataclasses import replace

from ssd_runtime.models.config import ModelConfig
from ssd_runtime.models.families.common import parse_attention, parse_decoder, parse_mlp, parse_window, slides
from ssd_runtime.models.fields import Fields
from ssd_runtime.models.layers.attention import Attention
from ssd_runtime.models.layers.layer import LayerSpec

ARCHITECTURES = {"qwen2": "Qwen2ForCausalLM"}
DEFAULTS = {"max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28}


def parse(fields: Fields) -> ModelConfig:
    fields = fields.with_defaults(**DEFAULTS)
    attention, mlp = replace(parse_attention(fields), qkv_bias=True), parse_mlp(fields)
    return parse_decoder(fields, "qwen2", lambda index: LayerSpec(windowed(attention, fields, index), mlp))


def windowed(attention: Attention, fields: Fields, index: int) -> Attention:
    """Gives the window, if it is switched on, to the layers after the first max_window_layers."""
    if not fields.flag("use_sliding_window"):
        return attention
    is_late = index >= fields.count("max_window_layers", low=0)
    return replace(attention, window=parse_window(fields)) if slides(fields, index, is_late) else attention
