"""Checks a checkpoint's tensors against its config, from their headers alone. Imports no torch."""

import re
from collections.abc import Mapping

from ssd_runtime.checkpoint.shards import FLOAT_TYPES, StoredTensor
from ssd_runtime.errors import InputError
from ssd_runtime.models.config import ModelConfig
from ssd_runtime.models.partial_models import adapter_error, draft_head_error
from ssd_runtime.models.tensor_names import EMBEDDING, HEAD, layer_prefix, tensor_shapes

_ADAPTER_TENSOR = re.compile(r"\.(lora_\w+|base_layer|ia3_l)\b|^prompt_embeddings$")
_DRAFT_HEAD_TENSOR = re.compile(r"^(model\.)?(fc|midlayer|d2t|medusa_head|eagle_module|\d+\.\d+\.linear)\b")


def checked_tensors(
    model: str, config: ModelConfig, stored: Mapping[str, StoredTensor]
) -> dict[str, StoredTensor]:
    """Returns the tensors by name, or refuses a checkpoint that does not match its config."""
    tensors, expected = dict(stored), tensor_shapes(config)
    if config.tied_embeddings and HEAD in stored:  # savers keep either copy or both
        tensors.setdefault(EMBEDDING, stored[HEAD])
        expected[HEAD] = expected[EMBEDDING]
    missing = [name for name in expected if name not in tensors]
    extra = [name for name in tensors if name not in expected and not name.endswith("rotary_emb.inv_freq")]
    if adapter := next(filter(_ADAPTER_TENSOR.search, extra), None):
        raise adapter_error(model, f"it holds the tensor {adapter}")
    # A whole model may carry a draft head beside its own tensors, and runs without it.
    if missing and (head := next(filter(_DRAFT_HEAD_TENSOR.search, extra), None)):
        raise draft_head_error(model, f"it holds the tensor {head}")
    for name in expected:
        if name in tensors and tensors[name].dtype not in FLOAT_TYPES:
            raise InputError(
                f"The model {model} stores {name} as {tensors[name].dtype}. Quantised checkpoints are not "
                "supported: use one in bf16, fp16 or fp32."
            )
    layers = tuple(layer_prefix(layer) for layer in range(config.layers))
    if unknown := next((name for name in extra if name.startswith(layers)), None):
        raise InputError(
            f"The model {model} holds the tensor {unknown}, which its config.json does not account for. "
            f"Use an unquantised {config.family} checkpoint with its own config.json."
        )
    if missing:
        raise _missing_error(model, missing, extra)
    for name, shape in expected.items():
        if tensors[name].shape != shape:
            raise InputError(
                f"In the model {model}, {name} has the shape {list(tensors[name].shape)}, but config.json "
                f"implies {list(shape)}. Use the config.json that belongs to these weights."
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
