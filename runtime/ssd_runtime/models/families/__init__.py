"""The model families, by config.json's `model_type`. A family is one file and one line here."""

from collections.abc import Mapping
from typing import Any

from ssd_runtime.errors import InputError
from ssd_runtime.models.config import ModelConfig
from ssd_runtime.models.families import llama, qwen2, qwen3
from ssd_runtime.models.families.fields import Fields

FAMILIES = {"llama": llama, "qwen2": qwen2, "qwen3": qwen3}


def parse_config(values: Mapping[str, Any], name: str) -> ModelConfig:
    """Parses the content of config.json with its family's parser. `name` names the model in errors."""
    fields = Fields(values, f"config.json of {name}")
    model_type, named = values.get("model_type"), fields.names("architectures")
    for key, family in FAMILIES.items():
        if (model_type == key and not named) or (model_type in (key, None) and family.ARCHITECTURE in named):
            config: ModelConfig = family.parse(fields)
            return config
    if model_type is None and not named:
        raise InputError(f"{fields.origin} has no model_type. Give a model in Hugging Face's format.")
    experts = ", a mixture of experts" if any("experts" in key for key in values) else ""
    supported = ", ".join(family.ARCHITECTURE for family in FAMILIES.values())
    raise InputError(
        f"The model {name} is a {', '.join(named) or model_type} (model_type {model_type!r}{experts}), which "
        f"is not supported. Choose a model of one of these architectures: {supported}."
    )
