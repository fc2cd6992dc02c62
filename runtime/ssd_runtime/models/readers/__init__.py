"""The quantised checkpoints that are read, by `quant_method`. A format is one file and one line here."""

import json
import statistics
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

from ssd_runtime.models.config import ModelConfig
from ssd_runtime.models.fields import Fields
from ssd_runtime.models.readers import awq, block_fp8, compressed_tensors, gptq
from ssd_runtime.models.readers.common import refusal
from ssd_runtime.models.scheme import Scheme
from ssd_runtime.models.tensor_names import HEAD_MODULE, layer_prefix, linear_modules

READERS = {"compressed-tensors": compressed_tensors, "fp8": block_fp8, "awq": awq, "gptq": gptq}


def with_quantization(config: ModelConfig, fields: Fields) -> ModelConfig:
    """Adds what config.json says about quantised weights."""
    if fields.values.get("quantization"):
        raise refusal(fields, "MLX's quantisation (quantization)")
    key = next((key for key in ("quantization_config", "compression_config") if fields.values.get(key)), None)
    if key is None:
        return config
    section = fields.section(key)
    section = replace(section, values=json.loads(config.usual_name(json.dumps(section.values))))
    method = section.text("quant_method", "an unnamed method").lower()
    if method not in READERS:
        raise refusal(fields, f"quantisation with {method} ({key})")
    choose = READERS[method].parse(section, config)
    schemes = {module: scheme for module in linear_modules(config) if (scheme := choose(module))}
    return with_schemes(replace(config, quant_method=method), schemes)


def with_schemes(config: ModelConfig, schemes: Mapping[str, Scheme]) -> ModelConfig:
    """Returns the config of a checkpoint that stores its modules so, with the formats that follow."""
    stored = linear_modules(config)

    def common_format(modules: list[str]) -> str:
        """Returns the format of fused modules: floats, if they differ in more than their scales' type."""
        if not all(module in schemes for module in modules):
            return config.dtype
        forms = {scheme.form(stored[modules[0]].inputs) for scheme in {schemes[each] for each in modules}}
        forms = forms if len(forms) == 1 else {replace(form, scales="fp32") for form in forms}
        return forms.pop().name if len(forms) == 1 else config.dtype

    formats = {"head": common_format([HEAD_MODULE])} if HEAD_MODULE in schemes else {}
    parts = {
        spec: {
            name: [block.module for each in matrix.stored("") for block in each.blocks]
            for name, matrix in spec.matrices().items()
        }
        for spec in set(config.layer_specs)
    }
    held: defaultdict[str, dict[int, str]] = defaultdict(dict)
    for index, spec in enumerate(config.layer_specs):
        for name, own in parts[spec].items():
            held[name][index] = common_format([layer_prefix(index) + module for module in own])
    for name, by_layer in held.items():
        formats[name] = usual = statistics.mode(by_layer.values())
        formats |= {f"{index}.{name}": each for index, each in by_layer.items() if each != usual}
    tied = config.tied_embeddings and HEAD_MODULE not in schemes  # the embedding is in floats
    return replace(config, schemes=schemes, formats=formats, tied_embeddings=tied)
