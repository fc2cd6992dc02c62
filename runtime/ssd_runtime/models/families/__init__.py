"""The model families, by config.json's `model_type`. A family is one file and one name here."""

import json
import re
from collections.abc import Mapping
from typing import Any

from ssd_runtime.errors import InputError
from ssd_runtime.models.config import ModelConfig
from ssd_runtime.models.families import (
    gemma3,
    granite_moe,
    llama,
    mistral,
    mixtral,
    phi3,
    qwen2,
    qwen3,
    qwen3_moe,
)
from ssd_runtime.models.fields import Fields
from ssd_runtime.models.partial_models import draft_head_error
from ssd_runtime.models.readers import with_quantization

FAMILIES = (llama, qwen2, qwen3, qwen3_moe, mistral, mixtral, phi3, gemma3, granite_moe)
ARCHITECTURES = {key: (name, family) for family in FAMILIES for key, name in family.ARCHITECTURES.items()}
_DRAFT_HEAD_WORD = re.compile("eagle|medusa|speculator|dflash", re.IGNORECASE)
_MISSING = {
    "latent attention": r'"kv_lora_rank": \d',
    "linear attention": r'"linear_(attention"|num_\w+": \d|attn_config": \{)',
    "state-space layers": r'"(mamba\w*|ssm_\w+|state_size)"',
    "shared experts": r'"(n_shared_experts|shared_(expert_)?intermediate_size)": [1-9]',
    "an encoder": r'"is_encoder_decoder": true',
}
"""What the runtime lacks, and how a config shows it."""


def parse_config(values: Mapping[str, Any], name: str) -> ModelConfig:
    """Parses the content of config.json with its family's parser. `name` names the model in errors."""
    fields = Fields(values, f"config.json of {name}")
    model_type, named = values.get("model_type"), fields.names("architectures")
    if fields.has("draft_vocab_size"):  # such heads claim their target's architecture
        raise draft_head_error(name, "its config.json has draft_vocab_size")
    for key, (architecture, family) in ARCHITECTURES.items():
        if (model_type == key and not named) or (model_type in (key, None) and architecture in named):
            return with_quantization(family.parse(fields), fields)
    if word := next(filter(_DRAFT_HEAD_WORD.search, [*named, str(model_type), *values]), None):
        raise draft_head_error(name, f"its config.json has {word}")
    if model_type is None and not named:
        raise InputError(f"{fields.origin} has no model_type. Give a model in Hugging Face's format.")
    lacking = " and ".join(what for what, sign in _MISSING.items() if re.search(sign, json.dumps(values)))
    supported = ", ".join(f"{architecture} ({key!r})" for key, (architecture, _) in ARCHITECTURES.items())
    raise InputError(
        f"The model {name} is a {', '.join(named) or model_type} (model_type {model_type!r})"
        f"{lacking and ' with '}{lacking}, which is not supported. Choose a model of one of these "
        f"architectures: {supported}."
    )
