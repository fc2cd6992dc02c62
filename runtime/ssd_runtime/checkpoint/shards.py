"""Which safetensors file holds each tensor, and where.

The safetensors library maps a whole file, which would double a loading process's memory, and its slices need
torch. The header alone is enough to read any part of a tensor directly.
"""

import math
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from ssd_kernels.numerics import BYTES, FloatType
from ssd_runtime.checkpoint.files import ModelFiles
from ssd_runtime.checkpoint.json_files import MAX_JSON_BYTES, parse_object, read_object
from ssd_runtime.errors import InputError

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
FLOAT_TYPES: dict[str, FloatType] = {"F32": "fp32", "BF16": "bf16", "F16": "fp16"}
AGAIN = "Download or copy the model again."
_SAMPLE_BYTES = 4096


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    dtype: str
    """In safetensors' own spelling."""
    shape: tuple[int, ...]
    start: int
    size: int

    def sample(self) -> bytes:
        """Reads the tensor's start, middle and end, which is enough to tell one training run from another."""
        count = min(self.size, _SAMPLE_BYTES)
        pieces = []
        with self.path.open("rb", buffering=0) as file:
            for offset in (0, (self.size - count) // 2, self.size - count):
                file.seek(self.start + offset)
                pieces.append(file.read(count))
        return b"".join(pieces)


def weight_files(files: ModelFiles) -> list[Path]:
    """Returns the path of every shard, downloading it if need be."""
    indexed_here = (files.folder / INDEX).is_file() and not (files.folder / SINGLE).is_file()
    if not indexed_here and (single := files.find(SINGLE)):
        return [single]
    index = files.find(INDEX)
    if index is None:
        raise _no_weights(files)
    paths = []
    for name in _shard_names(index):
        path = files.find(name)
        if path is None:
            raise InputError(f"The model {files.name} lacks {name}, which {INDEX} lists. {AGAIN}")
        paths.append(path)
    return paths


def stored_type(folder: Path) -> FloatType | None:
    """Returns the type of the largest tensor in the first shard that is already here."""
    first = folder / SINGLE
    if not first.is_file():
        names = _shard_names(folder / INDEX) if (folder / INDEX).is_file() else []
        first = next((folder / name for name in names if (folder / name).is_file()), first)
    tensors = read_header(first).values() if first.is_file() else ()
    return FLOAT_TYPES.get(max(tensors, key=lambda tensor: tensor.size).dtype) if tensors else None


def read_headers(files: ModelFiles) -> dict[str, StoredTensor]:
    tensors: dict[str, StoredTensor] = {}
    for path in weight_files(files):
        for name, tensor in read_header(path).items():
            if name in tensors:
                raise InputError(f"Both {tensors[name].path} and {path.name} hold the tensor {name}. {AGAIN}")
            tensors[name] = tensor
    return tensors


def read_header(path: Path) -> dict[str, StoredTensor]:
    try:
        file_size = path.stat().st_size
        with path.open("rb") as file:
            lead = file.read(8)
            length = int.from_bytes(lead, "little")
            if lead == b"version ":
                raise InputError(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull` there.")
            if length > MAX_JSON_BYTES:
                raise InputError(f"{path} is not a safetensors file. {AGAIN}")
            if 8 + length > file_size:
                raise InputError(f"{path} is cut off inside its header. {AGAIN}")
            entries = parse_object(file.read(length), f"The header of {path}")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the file's permissions.") from None
    entries.pop("__metadata__", None)
    tensors = {name: _parse_entry(path, name, entry, 8 + length) for name, entry in entries.items()}
    end = 8 + length
    for tensor in sorted(tensors.values(), key=lambda tensor: (tensor.start, tensor.size)):
        if tensor.start != end:
            raise InputError(f"The header of {path} is damaged: its tensors overlap or leave gaps. {AGAIN}")
        end += tensor.size
    if end != file_size:
        fault = "cut off" if end > file_size else "damaged"
        raise InputError(f"{path} is {fault}: it has {file_size:,} bytes and should have {end:,}. {AGAIN}")
    return tensors


def _parse_entry(path: Path, name: str, entry: Any, data_start: int) -> StoredTensor:
    match entry:
        case {"dtype": str(dtype), "shape": list(shape), "data_offsets": [int(begin), int(end)]} if (
            0 <= begin <= end and all(type(extent) is int and extent >= 0 for extent in shape)
        ):
            if dtype not in FLOAT_TYPES or math.prod(shape) * BYTES[FLOAT_TYPES[dtype]] == end - begin:
                return StoredTensor(path, dtype, tuple(shape), data_start + begin, end - begin)
    raise InputError(f"The header of {path} is damaged at the tensor {name}. {AGAIN}")


def _shard_names(index: Path) -> list[str]:
    shards = read_object(index).get("weight_map")
    if not isinstance(shards, dict) or not shards:
        raise InputError(f"{index} has no weight_map. {AGAIN}")
    for name in shards.values():
        if not (isinstance(name, str) and name.endswith(".safetensors") and PurePosixPath(name).name == name):
            raise InputError(f"{index} lists {name!r}, which is no safetensors file beside it. {AGAIN}")
    return sorted(set(shards.values()))


def _no_weights(files: ModelFiles) -> InputError:
    problem = f"The model {files.name} has no {SINGLE} or {INDEX}"
    for pattern in ("*.bin", "*.pt", "*.pth", "*.gguf"):
        for other in files.folder.glob(pattern):
            return InputError(
                f"{problem}, only {other.name}. Only safetensors weights are loaded: get or save the model "
                "in that format."
            )
    return InputError(f"{problem}. Only safetensors weights are loaded: get the whole model in that format.")
