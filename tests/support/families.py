"""Tiny random checkpoints of each family, as transformers builds and saves them.

They have the tokenizer of `checkpoints`. Windows are shorter than a page, and divide none.
"""

import torch

from support.checkpoints import END, START, VOCABULARY, write_tokenizer

_SIZES = {
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": VOCABULARY,
    "max_position_embeddings": 2048,
    "bos_token_id": START,
    "eos_token_id": END,
    "pad_token_id": None,
}
_GEMMA = {
    "num_hidden_layers": 3,
    "head_dim": 32,
    "query_pre_attn_scalar": 20,
    "sliding_window": 7,
    "sliding_window_pattern": 2,
    "rope_local_base_freq": 100.0,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}
_VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
FAMILIES = {
    "mistral": {"sliding_window": 11},
    "phi3": {"sliding_window": 19, "partial_rotary_factor": 0.75},
    "gemma3_text": _GEMMA,
    "gemma3": _GEMMA,
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 21},
    "qwen3_moe": {
        "num_hidden_layers": 3,
        "head_dim": 32,
        "num_experts": 12,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 64,
        "norm_topk_prob": True,
        "mlp_only_layers": [1],
    },
    "granitemoe": {
        "intermediate_size": 40,
        "num_local_experts": 6,
        "num_experts_per_tok": 3,
        "embedding_multiplier": 3.0,
        "attention_multiplier": 0.15,
        "residual_multiplier": 0.4,
        "logits_scaling": 1.5,
        "rms_norm_eps": 1e-2,
        "tie_word_embeddings": True,
    },
}


def family_checkpoint(folder, family, *, seed=0, noise=0.0, original_format=True, **overrides):
    """Write a model and return its folder. `overrides` are keys of its config.

    `noise` moves it away from the model of the same seed, as for a draft. Without `original_format`, the
    tensors have the names and shapes that transformers holds in memory.
    """
    from transformers import AutoConfig, AutoModelForCausalLM

    settings = _SIZES | FAMILIES.get(family, {}) | overrides
    if family == "gemma3":
        settings = {"text_config": settings, "vision_config": _VISION | {"image_size": 16, "patch_size": 8}}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **settings), dtype=torch.bfloat16)
    own, other = (torch.Generator().manual_seed(each) for each in (seed, seed + 7919))
    for name, weight in model.named_parameters():
        values = torch.randn(weight.shape, generator=own) + noise * torch.randn(weight.shape, generator=other)
        if "norm" in name:
            gain = 4 if name.endswith("model.norm.weight") else 1.3
            values = gain * (1 + 0.1 * values) - int(family.startswith("gemma"))
        else:
            values *= weight.shape[-1] ** -0.5
        weight.data.copy_(values)
    model.save_pretrained(folder, save_original_format=original_format)
    write_tokenizer(folder)
    return str(folder)
