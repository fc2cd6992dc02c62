"""Tiny checkpoints that the formats' own libraries quantised. scripts/quantised-fixtures writes them."""

import hashlib
import json
import shutil
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from ssd_kernels.numerics import Numerics
from ssd_kernels.reference.layers import widened
from ssd_kernels.registry import open_backend
from ssd_runtime.checkpoint.loading import load_weights
from ssd_runtime.spec import ModelSource
from support.checkpoints import make_checkpoint
from support.saved_forms import edit_json, edit_tensors

FIXTURES = Path(__file__).parents[1] / "fixtures" / "quantised"
CASES = sorted(path.stem for path in FIXTURES.glob("*.safetensors"))


def digest(matrix):
    """Equal for equal numbers, whatever their type and the signs of their zeros."""
    return hashlib.sha256((matrix.detach().float() + 0.0).contiguous().numpy().tobytes()).hexdigest()[:12]


def record(case):
    """`digests` has two for each quantised module: of its exact weights, and of them in the model's type."""
    with safe_open(FIXTURES / f"{case}.safetensors", "pt") as file:
        return json.loads(file.metadata()["record"])


def quantised_checkpoint(folder, case):
    """A fixture holds only the quantised tensors. The others are made here."""
    known = record(case)
    make_checkpoint(folder, **known["model"], quantization_config=known["quantization_config"])
    path = Path(folder, "model.safetensors")
    floats = load_file(path).items()
    kept = {
        name: each.clone() for name, each in floats if name.removesuffix(".weight") not in known["digests"]
    }
    save_file(kept | load_file(FIXTURES / f"{case}.safetensors"), path, {"format": "pt"})
    return str(folder)


def loaded_matrices(model, rank=0, ranks=1, **fields):
    """One rank's part of each linear module as the runtime holds it, widened to fp32."""
    source, backend = ModelSource(str(model), **fields), open_backend(Numerics("reference"))
    weights = load_weights(source, backend, rank, ranks)
    matrices = {"lm_head": widened(weights.head, dtype=torch.float32)}
    for index, layer in enumerate(weights.layers):
        for name, matrix in layer.spec.matrices(ranks).items():
            fused, blocks = widened(layer.matrices[name], dtype=torch.float32), matrix.blocks
            parts = fused.split([len(each.share(rank, ranks)) for each in blocks]) if blocks[1:] else [fused]
            matrices |= {
                f"model.layers.{index}.{each.module}": part for each, part in zip(blocks, parts, strict=True)
            }
    return matrices


def float_copy(model, folder, matrices):
    """Writes `model` as an fp32 checkpoint in which `matrices` take the place of their modules' tensors."""

    def change(tensors):
        for name, tensor in list(tensors.items()):
            module, _, part = name.rpartition(".")
            tensors[name] = tensor.float()
            if module in matrices and part != "bias":
                del tensors[name]
        tensors.update({f"{module}.weight": matrix for module, matrix in matrices.items()})

    shutil.copytree(model, folder)
    edit_tensors(folder, change)
    edit_json(Path(folder, "config.json"), quantization_config=None, torch_dtype="float32")
    return str(folder)
