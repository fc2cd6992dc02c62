"""From a model's name to its dimensions, its folder and its identity. Imports no torch."""

import hashlib
import json
import logging
from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

from ssd_kernels.formats import ROUNDED
from ssd_runtime.checkpoint.contents import checked_tensors, with_stored_types
from ssd_runtime.checkpoint.files import ADAPTER_CONFIG, ModelFiles, model_files
from ssd_runtime.checkpoint.json_files import parse_object, read_exact_text, read_object
from ssd_runtime.checkpoint.shards import headers_here, read_headers, shard_versions
from ssd_runtime.errors import InputError
from ssd_runtime.models.config import ModelConfig
from ssd_runtime.models.families import parse_config
from ssd_runtime.models.fields import Fields
from ssd_runtime.models.fingerprint import arithmetic
from ssd_runtime.models.readers.common import REMEDY
from ssd_runtime.sampling_params import SamplingParams
from ssd_runtime.spec import ModelSource

logger = logging.getLogger(__name__)
_ANNOUNCEMENTS = {
    "hf_quant_config.json": "ModelOpt",
    "quantize_config.json": "an early AutoGPTQ",
    "quant_config.json": "an early AutoAWQ",
}
_SAMPLING_KEYS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


@dataclass(frozen=True)
class ModelIdentity:
    revision: str | None
    """The hub's commit; None for a folder."""
    fingerprint: str
    """Of the dimensions and a sample of every tensor. It survives moving the model and sharding it anew."""


def read_config(source: ModelSource) -> ModelConfig:
    """Reads a model's config, with the formats that it will be held in. Downloads no weights."""
    config = _stored_config(source)
    if config.schemes:
        if source.quantize:
            raise InputError(
                f"The model {source.name} is already quantised with {config.quant_method}, so it cannot be "
                f"rounded to {source.quantize}, by quantize or as a self draft. Give its float checkpoint, "
                "or leave out quantize and choose another draft.",
                "quantize",
            )
        return config
    if source.quantize:
        return config.rounded(ROUNDED[source.quantize], ROUNDED["int8"])
    return config.rounded("int8", "int8") if source.int8 else config


def _stored_config(source: ModelSource) -> ModelConfig:
    """Reads the checkpoint's own config. The types of any weights that are here override its own."""
    if source.weights == "random" and source.config_json is not None:
        return _parsed(source.config_json, f"The config of {source.name}", source.name)
    files = model_files(source)
    document = read_exact_text(path := files.folder / "config.json"), path, source.name
    config = _parsed(*document)
    more = _generation_config(files).token_ids("eos_token_id", config.vocabulary)
    if source.weights == "checkpoint" and config.schemes:
        config = _parsed_with_types(*document, shard_versions(files.folder))
    elif source.weights == "checkpoint":
        stored = next(headers_here(files.folder), {})
        if not config.quant_method:
            _refuse_other_announcements(files, ask_hub=not stored)
        config = with_stored_types(config, stored)
    return replace(config, end_tokens=tuple(dict.fromkeys(config.end_tokens + more)))


# A config is read many times in a search or a load, and a quantised mixture has up to 36,000 modules to list.
@lru_cache(8)
def _parsed(text: str, origin: object, name: str) -> ModelConfig:
    return parse_config(parse_object(text, origin), name)


@lru_cache(8)
def _parsed_with_types(text: str, path: Path, name: str, _shard_versions: Hashable) -> ModelConfig:
    stored = {key: tensor for shard in headers_here(path.parent) for key, tensor in shard.items()}
    return with_stored_types(_parsed(text, path, name), stored)


def _refuse_other_announcements(files: ModelFiles, ask_hub: bool) -> None:
    """Refuses a quantised model whose config.json does not say so."""
    for name, tool in _ANNOUNCEMENTS.items():
        if (files.folder / name).is_file() or (ask_hub and files.find_optional(name, "it will be refused")):
            fields = Fields(read_object(files.folder / name), name)
            method = f"{tool} {fields.section('quantization').text('quant_algo', '')}".strip()
            cause = f"The model {files.name} is quantised with {method} ({name})"
            raise InputError(f"{cause}, which is not supported. {REMEDY}")


def read_sampling_defaults(source: ModelSource) -> dict[str, float | int]:
    """Returns the sampling settings in the model's generation_config.json, as SamplingParams names them.

    `do_sample` is not read, as in vLLM: transformers decodes greedily without it, but a server samples.
    """
    if source.weights == "random":
        return {}
    fields = _generation_config(model_files(source))
    defaults = {key: fields.values[key] for key in _SAMPLING_KEYS if fields.has(key)}
    if "top_k" in defaults:
        defaults["top_k"] = fields.count("top_k", low=-1)
    try:
        SamplingParams(**defaults)
    except InputError as error:
        raise InputError(f"In {fields.origin}, {error} Correct the file.") from None
    return defaults


def fetch(source: ModelSource) -> Path:
    """Downloads the model's weights if need be, checks their headers, and returns its folder."""
    read_config(source)  # refuses an unsupported model before the download
    files = model_files(source)
    if source.weights == "checkpoint":
        stored = read_headers(files)
        checked_tensors(source.name, read_config(source), stored)  # the config now has the stored types
        if (files.folder / ADAPTER_CONFIG).is_file():
            logger.warning("The adapter beside the weights of %s is ignored. Merge it to use it.", files.name)
    return files.folder


def identify(source: ModelSource) -> ModelIdentity:
    """Returns a model's commit and fingerprint. Downloads the weights if they are not here."""
    c = read_config(source)
    digest = hashlib.sha256(json.dumps(arithmetic(c)).encode())
    if source.weights == "random":
        digest.update(f"random {c.dtype}".encode())
        return ModelIdentity(None, digest.hexdigest()[:32])
    files = model_files(source)
    for name, tensor in sorted(read_headers(files).items()):
        digest.update(json.dumps([name, tensor.dtype, tensor.shape]).encode() + tensor.sample())
    return ModelIdentity(files.commit, digest.hexdigest()[:32])


def _generation_config(files: ModelFiles) -> Fields:
    path = files.find_expected("generation_config.json")
    return Fields(read_object(path) if path else {}, str(path))
