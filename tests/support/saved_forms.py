"""Rewrites a checkpoint in the other forms that savers produce."""

import json
from pathlib import Path

from safetensors.torch import load_file, save_file


def edit_json(path, **changes):
    """None removes a key."""
    path = Path(path)
    values = (json.loads(path.read_text()) if path.exists() else {}) | changes
    path.write_text(json.dumps({k: v for k, v in values.items() if v is not None or k not in changes}))


def edit_tensors(folder, change):
    """`change` alters the dictionary of tensors in place."""
    path = Path(folder, "model.safetensors")
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    change(tensors)
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, path, {"format": "pt"})


def shard(folder, count=3):
    """Deal the tensors out, so that the parts of one fused matrix lie in different files."""
    single = Path(folder, "model.safetensors")
    tensors = load_file(single)
    names = [f"model-{index + 1:05}-of-{count:05}.safetensors" for index in range(count)]
    places = {tensor: names[index % count] for index, tensor in enumerate(sorted(tensors))}
    for name in names:
        held = {key: tensor for key, tensor in tensors.items() if places[key] == name}
        save_file(held, Path(folder, name), {"format": "pt"})
    edit_json(Path(folder, "model.safetensors.index.json"), metadata={}, weight_map=places)
    single.unlink()
