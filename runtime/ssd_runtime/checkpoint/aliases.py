"""Gives a checkpoint's tensors the names that its family expects. Imports no torch."""

from collections.abc import Mapping
from dataclasses import replace

from ssd_runtime.checkpoint.shards import StoredTensor
from ssd_runtime.models.config import ModelConfig
from ssd_runtime.models.layers.experts import Experts
from ssd_runtime.models.tensor_names import layer_prefix


def usual_tensors(config: ModelConfig, stored: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
    """Renames the tensors, and shows one that holds all experts as a tensor for each of their modules.

    A stack of the wrong shape is left as it is, to be refused under its own name.
    """
    names = {config.usual_name(name): name for name in stored}
    tensors = {usual: stored[name] for usual, name in names.items()}
    for index, (_, mlp) in enumerate(config.layer_specs):
        for name, matrix in mlp.stacks().items() if isinstance(mlp, Experts) else ():
            prefix = layer_prefix(index)
            if (stack := tensors.pop(prefix + name, None)) is None:
                continue
            experts = list(mlp.matrices(1)[matrix].stored(prefix))
            if stack.shape != (len(experts), experts[0].shape.weight_rows, experts[0].shape.inputs):
                tensors[names[prefix + name]] = stack
                continue
            blocks = [block for each in experts for block in each.blocks]
            size = stack.size // len(blocks)
            for place, block in enumerate(blocks):
                view = replace(
                    stack, shape=(block.rows, stack.shape[2]), start=stack.start + place * size, size=size
                )
                tensors[f"{block.module}.weight"] = view
    return tensors
