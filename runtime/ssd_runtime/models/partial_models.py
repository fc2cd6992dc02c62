"""Refusals of checkpoints that work only together with another model. `evidence` is what shows it."""

from ssd_runtime.errors import InputError


def draft_head_error(model: str, evidence: str) -> InputError:
    return InputError(
        f"The model {model} is a draft head such as EAGLE or Medusa ({evidence}), which reads the target's "
        "hidden states and is not supported. Choose a whole language model: for a draft, a small one of "
        "the target's family."
    )


def adapter_error(model: str, evidence: str) -> InputError:
    return InputError(
        f"The model {model} is an adapter such as LoRA ({evidence}), which is not supported. Merge it into "
        "its base model with PEFT's merge_and_unload(), save the result, and give that folder."
    )
