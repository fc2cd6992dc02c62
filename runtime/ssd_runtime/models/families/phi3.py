"""Phi-3 and Phi-4. Matrices that share an input are stored fused, and RoPE may turn only a part of a head."""

from dataclasses import replace

from ssd_runtime.models.config import ModelConfig
from ssd_runtime.models.families.common import parse_attention, parse_decoder, parse_mlp, parse_window
from ssd_runtime.models.families.rope_scaling import RopeKeys
from ssd_runtime.models.fields import Fields
from ssd_runtime.models.layers.layer import LayerSpec

ARCHITECTURES = {"phi3": "Phi3ForCausalLM"}
_MODULES = "mlp.gate_up_proj", "mlp.gate_up_proj", "mlp.down_proj"


def parse(fields: Fields) -> ModelConfig:
    fields = fields.with_defaults(
        max_position_embeddings=4096, original_max_position_embeddings=4096, rms_norm_eps=1e-5
    )
    # Early checkpoints have other names for longrope.
    rope = RopeKeys(may_be_partial=True, kinds={"su": "longrope", "yarn": "longrope"})
    attention = replace(parse_attention(fields, rope), window=parse_window(fields), fused=True)
    mlp = replace(parse_mlp(fields), modules=_MODULES)
    return parse_decoder(fields, "phi3", lambda _: LayerSpec(attention, mlp))
