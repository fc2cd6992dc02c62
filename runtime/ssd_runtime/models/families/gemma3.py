"""Gemma 3's text model, alone or inside a multimodal checkpoint. Most layers have a window."""

import math
from dataclasses import replace

from ssd_runtime.models.config import ModelConfig
from ssd_runtime.models.families.common import (
    parse_attention,
    parse_decoder,
    parse_mlp,
    parse_window,
    slides,
    with_biases,
)
from ssd_runtime.models.fields import Fields
from ssd_runtime.models.layers.attention import Attention
from ssd_runtime.models.layers.layer import LayerSpec

ARCHITECTURES = {"gemma3_text": "Gemma3ForCausalLM", "gemma3": "Gemma3ForConditionalGeneration"}
_DEFAULTS = {
    "vocab_size": 262208, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26,
    "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "max_position_embeddings": 131072,
    "hidden_activation": "gelu_pytorch_tanh", "sliding_window": 4096, "tie_word_embeddings": True,
    "eos_token_id": 1, "rope_theta": 1e6,
}  # fmt: skip
_OUTER_KEYS = ("dtype", "torch_dtype", "eos_token_id", "tie_word_embeddings")
_ALIASES = (
    ("language_model.model.", "model."),
    ("model.language_model.", "model."),
    ("language_model.lm_head", "lm_head"),
)


def parse(outer: Fields) -> ModelConfig:
    text = outer.section("text_config") if outer.has("text_config") else outer
    shared = {key: outer.values[key] for key in _OUTER_KEYS if outer.has(key)}
    fields = Fields({**text.values, **shared}, text.origin, _DEFAULTS)
    for key in ("attn_logit_softcapping", "final_logit_softcapping", "use_bidirectional_attention"):
        if fields.values.get(key):
            raise fields.unsupported(key)

    def attention(kind: str, **older: object) -> Attention:
        own = {"rope_parameters": fields.section("rope_parameters").section(kind).values, **older}
        return replace(
            with_biases(parse_attention(replace(fields, values={**fields.values, **own})), fields),
            scale=fields.positive("query_pre_attn_scalar", 256) ** -0.5,
            head_norm=True,
            post_norm="post_attention_layernorm",
        )

    full, pattern = attention("full_attention"), fields.count("sliding_window_pattern", 6)
    local = attention(
        "sliding_attention", rope_theta=fields.positive("rope_local_base_freq", 1e4), rope_scaling=None
    )
    local = replace(local, window=parse_window(fields))
    mlp = replace(
        parse_mlp(fields, activation="hidden_activation"),
        norm="pre_feedforward_layernorm",
        post_norm="post_feedforward_layernorm",
    )
    config = parse_decoder(
        fields,
        "gemma3",
        lambda n: LayerSpec(local if slides(fields, n, (n + 1) % pattern > 0) else full, mlp),
    )
    return replace(config, embedding_scale=math.sqrt(config.hidden), norm_offset=1.0, aliases=_ALIASES)
