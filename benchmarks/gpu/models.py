"""The published sizes of models with experts or windows."""

from typing import Any

from ssd_runtime.models.config import ModelConfig
from ssd_runtime.models.families import parse_config
from ssd_tune.settings import ModelSettings, load_group


def _sizes(family: str, *sizes: int, **more: Any) -> dict[str, Any]:
    keys = (
        *("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads"),
        *("num_key_value_heads", "head_dim", "vocab_size"),
    )
    return {"model_type": family, "dtype": "bfloat16", **dict(zip(keys, sizes, strict=True)), **more}


_QWEN = dict(load_group(ModelSettings, "model", "qwen3-30b-a3b").dimensions["Qwen/Qwen3-30B-A3B"])
_BLOCK_FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128], "activation_scheme": "dynamic"}
_CONFIGS = {
    "Qwen3-30B-A3B": _QWEN,
    "Qwen3-30B-A3B-FP8": _QWEN | {"quantization_config": _BLOCK_FP8},
    "Mixtral-8x7B": _sizes(
        "mixtral", 32, 4096, 14336, 32, 8, 128, 32_000, num_local_experts=8, num_experts_per_tok=2
    ),
    "Gemma-3-27B": _sizes("gemma3_text", 62, 5376, 21504, 32, 16, 128, 262_208, sliding_window=1024),
    "Gemma-3-12B": _sizes("gemma3_text", 48, 3840, 15360, 16, 8, 256, 262_208, sliding_window=1024),
    "Phi-3-mini": _sizes("phi3", 32, 3072, 8192, 32, 32, 96, 32_064, sliding_window=2047),
}
MODELS: dict[str, ModelConfig] = {name: parse_config(values, name) for name, values in _CONFIGS.items()}
