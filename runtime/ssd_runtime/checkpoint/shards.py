"""Which safetensors file holds each tensor, and where.

The safetensors library maps a whole file, which would double a loading process's memory, and its slices need
torch. The header alone is enough to read any part of a tensor directly.
"""

import logging
import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from ssd_kernels.numerics import BYTES, FloatType
from ssd_runtime.checkpoint.files import ADAPTER_CONFIG, ModelFiles
from ssd_runtime.checkpoint.json_files import MAX_JSON_BYTES, parse_object, read_object
from ssd_runtime.errors import InputError
from ssd_runtime.models.partial_models import adapter_error

logger = logging.getLogger(__name__)
SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
FLOAT_TYPES: dict[str, FloatType] = {"F32": "fp32", "BF16": "bf16", "F16": "fp16"}
_WIDTHS = {"I64": 8, "I32": 4, "I8": 1, "F8_E4M3": 1} | {
    key: BYTES[each] for key, each in FLOAT_TYPES.items()
}
AGAIN = "Download or copy the model again."
_SAMPLE_BYTES = 4096
_COMPARED_BYTES = 2**20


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

    def equals(self, other: "StoredTensor") -> bool:
        """Compares two tensors in every byte, a piece at a time."""
        if self == other:
            return True
        if (self.dtype, self.shape) != (other.dtype, other.shape):
            return False
        with self.path.open("rb") as mine, other.path.open("rb") as theirs:
            mine.seek(self.start)
            theirs.seek(other.start)
            counts = (min(_COMPARED_BYTES, self.size - done) for done in range(0, self.size, _COMPARED_BYTES))
            return all(mine.read(count) == theirs.read(count) for count in counts)


def headers_here(folder: Path) -> Iterator[dict[str, StoredTensor]]:
    """Yields the tensors of each shard that is already here."""
    is_sharded = (folder / INDEX).is_file() and not (folder / SINGLE).is_file()
    places = _read_index(folder / INDEX) if is_sharded else {}
    for shard in sorted(set(places.values())) or [SINGLE]:
        if (folder / shard).is_file():
            held = read_header(folder / shard)
            yield {name: tensor for name, tensor in held.items() if places.get(name, shard) == shard}


def shard_versions(folder: Path) -> Hashable:
    """Returns a value that changes when a shard or the index is added, removed or written."""
    found = {path.name: path.stat() for path in folder.glob("*.safetensors*") if path.is_file()}
    return frozenset((name, each.st_ino, each.st_size, each.st_ctime_ns) for name, each in found.items())


def read_headers(files: ModelFiles) -> dict[str, StoredTensor]:
    """Returns every tensor's place, downloading the shards if need be. Of two copies, the index chooses."""
    indexed_here = (files.folder / INDEX).is_file()
    if (not indexed_here or (files.folder / SINGLE).is_file()) and (single := files.find(SINGLE)):
        if indexed_here and any(files.folder.glob("model-*.safetensors")):
            logger.warning(
                "The model %s has both %s and shards. The shards are ignored, as transformers ignores them. "
                "Delete whichever is stale.",
                files.name,
                SINGLE,
            )
        return read_header(single)
    index = files.find(INDEX)
    if index is None:
        raise _no_weights(files)
    places = _read_index(index)
    copies: dict[str, dict[str, StoredTensor]] = {}
    for shard in sorted(set(places.values())):
        path = files.find(shard)
        if path is None:
            raise InputError(f"The model {files.name} lacks {shard}, which {INDEX} lists. {AGAIN}")
        for name, tensor in read_header(path).items():
            copies.setdefault(name, {})[shard] = tensor
    tensors = {}
    for name, by_shard in copies.items():
        shard = next(iter(by_shard)) if len(by_shard) == 1 else places.get(name, "")
        if shard not in by_shard:
            holders = " and ".join(by_shard)
            raise InputError(f"{holders} each hold the tensor {name}, and {index} chooses none. {AGAIN}")
        tensors[name] = by_shard[shard]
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
            if dtype not in _WIDTHS or math.prod(shape) * _WIDTHS[dtype] == end - begin:
                return StoredTensor(path, dtype, tuple(shape), data_start + begin, end - begin)
    raise InputError(f"The header of {path} is damaged at the tensor {name}. {AGAIN}")


def _read_index(index: Path) -> dict[str, str]:
    """Returns the name of each tensor's file."""
    shards = read_object(index).get("weight_map")
    if not isinstance(shards, dict) or not shards:
        raise InputError(f"{index} has no weight_map. {AGAIN}")
    for name in shards.values():
        if not (isinstance(name, str) and name.endswith(".safetensors") and PurePosixPath(name).name == name):
            raise InputError(f"{index} lists {name!r}, which is no safetensors file beside it. {AGAIN}")
    return shards


def _no_weights(files: ModelFiles) -> InputError:
    if files.find_optional(ADAPTER_CONFIG):
        return adapter_error(files.name, f"it has {ADAPTER_CONFIG} and no {SINGLE}")
    if files.commit is None and (shard := next(files.folder.glob("model-*.safetensors"), None)):
        return InputError(f"The model {files.name} has shards such as {shard.name}, but no {INDEX}. {AGAIN}")
    problem = f"The model {files.name} has no {SINGLE} or {INDEX}"
    for pattern in ("*.bin", "*.pt", "*.pth", "*.gguf"):
        for other in files.folder.glob(pattern):
            return InputError(
                f"{problem}, only {other.name}. Only safetensors weights are loaded: get or save the model "
                "in that format."
            )
    return InputError(f"{problem}. Only safetensors weights are loaded: get the whole model in that format.")
