"""Checks a checkpoint's tensors against its config, from their headers alone. Imports no torch."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace

from ssd_kernels.numerics import FloatType
from ssd_runtime.checkpoint.aliases import usual_tensors
from ssd_runtime.checkpoint.shards import FLOAT_TYPES, StoredTensor
from ssd_runtime.errors import InputError
from ssd_runtime.models.config import ModelConfig
from ssd_runtime.models.layers.experts import Experts
from ssd_runtime.models.partial_models import adapter_error, draft_head_error
from ssd_runtime.models.readers import with_schemes
from ssd_runtime.models.tensor_names import (
    EMBEDDING,
    HEAD,
    HEAD_MODULE,
    expected_tensors,
    layer_prefix,
    part_modules,
)

_ADAPTER_TENSOR = re.compile(r"\.(lora_\w+|base_layer|ia3_l)\b|^prompt_embeddings$")
_DRAFT_HEAD_TENSOR = re.compile(r"^(model\.)?(fc|midlayer|d2t|medusa_head|eagle_module|\d+\.\d+\.linear)\b")
_OWN_CONFIG = "Use the config.json that belongs to these weights."
_ACTIVATION_SCALE = re.compile(r"\.(input|output|q|k|v|kv)_(scale|zero_point)$")  # none is used


def with_stored_types(config: ModelConfig, stored: Mapping[str, StoredTensor]) -> ModelConfig:
    """Returns the config with the types of these tensors, which may be only some of the model's."""
    stored = usual_tensors(config, stored)

    def type_of(name: str) -> FloatType | None:
        return FLOAT_TYPES.get(stored[name].dtype) if name in stored else None

    if not config.schemes:
        largest = max(stored, key=lambda name: stored[name].size, default="")
        return replace(config, dtype=type_of(largest) or config.dtype)
    # Quantisers leave routers and stacked experts in floats, often with no word in config.json.
    mixtures: dict[object, Iterable[str]] = {
        part: part_modules(part) for part in config.parts if isinstance(part, Experts)
    }
    optional = (
        layer_prefix(n) + name
        for n, spec in enumerate(config.layer_specs)
        for name in mixtures.get(spec.mlp, ())
    )
    skipped = {module for module in optional if type_of(f"{module}.weight")}
    schemes = {
        module: replace(scheme, scales=type_of(f"{module}.{scheme.SCALES}") or scheme.scales)
        for module, scheme in config.schemes.items()
        if module not in skipped
    }
    return with_schemes(replace(config, dtype=type_of(EMBEDDING) or config.dtype), schemes)


def checked_tensors(
    model: str, config: ModelConfig, stored: Mapping[str, StoredTensor]
) -> dict[str, StoredTensor]:
    """Returns the tensors by name, or refuses a checkpoint that does not match its config."""
    tensors, expected = usual_tensors(config, stored), expected_tensors(config)
    if config.tied_embeddings and HEAD in tensors:  # savers keep either copy or both
        tensors.setdefault(EMBEDDING, tensors[HEAD])
    missing = [name for name, each in expected.items() if each.required and name not in tensors]
    extra = [name for name in tensors if name not in expected and not name.endswith("rotary_emb.inv_freq")]
    if config.quant_method:
        extra = [name for name in extra if not _ACTIVATION_SCALE.search(name)]
    if adapter := next(filter(_ADAPTER_TENSOR.search, extra), None):
        raise adapter_error(model, f"it holds the tensor {adapter}")
    # A whole model may carry a draft head beside its own tensors, and runs without it.
    if missing and (head := next(filter(_DRAFT_HEAD_TENSOR.search, extra), None)):
        raise draft_head_error(model, f"it holds the tensor {head}")
    present = {name: each for name, each in expected.items() if name in tensors}
    for name, each in present.items():
        if tensors[name].dtype not in each.types:
            raise InputError(
                f"The model {model} stores {name} as {tensors[name].dtype}, but config.json implies "
                f"{' or '.join(each.types)}. {_OWN_CONFIG}"
            )
    modules = (f"{HEAD_MODULE}.weight_", *(layer_prefix(layer) for layer in range(config.layers)))
    if unknown := next((name for name in extra if name.startswith(modules)), None):
        raise InputError(
            f"The model {model} holds the tensor {unknown}, which its config.json does not account for "
            f"(its shape is {list(tensors[unknown].shape)}). {_OWN_CONFIG}"
        )
    if missing:
        raise _missing_error(model, missing, extra)
    for name, (_, shape, _) in present.items():
        found = tensors[name].shape
        if found != shape and not (found == () and shape == (1, 1)) and (*found, 1) != shape:  # of scales
            raise InputError(
                f"In the model {model}, {name} has the shape {list(found)}, but config.json implies "
                f"{list(shape)}. {_OWN_CONFIG}"
            )
    return tensors


def _missing_error(model: str, missing: list[str], extra: list[str]) -> InputError:
    """Explains absent tensors. Every file is whole by now, so another download would not help."""
    others = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
    problem = f"The model {model} lacks the tensor {missing[0]}{others}"
    if extra:
        return InputError(
            f"{problem}, and holds others, such as {extra[0]}. Use a causal language model whose tensors "
            "have the names that transformers saves."
        )
    if missing == [HEAD]:
        return InputError(
            f"{problem}. If its embedding is its head, set tie_word_embeddings to true in config.json."
        )
    return InputError(f"{problem}. Save the whole model, or use the config.json of these weights.")
