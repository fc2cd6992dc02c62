"""Tiny random checkpoints in Hugging Face's format, with peaked logits that depend on the context.

Token b is the byte b. A plain prompt and a chat both begin with START. The model can choose END at any time,
so a test that needs a fixed length sets ignore_eos.
"""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors

from ssd_runtime.models.families import parse_config

START, END, ROLE, THINK = 256, 257, 258, 259
VOCABULARY = 260
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "{% if message.role not in ['system', 'user', 'assistant'] %}"
    "{{ raise_exception('Unknown role ' + message.role) }}{% endif %}"
    "<|role|>{{ message.role }}\n{{ message.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<|role|>assistant\n{% if enable_thinking %}<think>{% endif %}{% endif %}"
)
_TYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
_ARCHITECTURES = {"llama": "LlamaForCausalLM", "qwen2": "Qwen2ForCausalLM", "qwen3": "Qwen3ForCausalLM"}


def make_checkpoint(folder, *, seed=0, family="llama", dtype="bf16", like=None, noise=0.0, **overrides):
    """Write a model and return its folder. `overrides` are keys of config.json; None removes one.

    With `like`, the model is a copy of that one with `noise` on its weights: 0.1 gives a draft whose greedy
    token is the other's about two times in three.
    """
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    config = json.loads(Path(like, "config.json").read_text()) if like else _tiny_config(family, dtype)
    config = {key: value for key, value in (config | overrides).items() if value is not None}
    tensors = _random_tensors(config, torch.Generator().manual_seed(seed + 7919 * bool(like)))
    for name, original in load_file(Path(like, "model.safetensors")).items() if like else ():
        if name in tensors:
            shared = tuple(slice(min(pair)) for pair in zip(original.shape, tensors[name].shape, strict=True))
            tensors[name][shared] = original[shared] + (noise * (original.dim() == 2)) * tensors[name][shared]
    stored = getattr(torch, config.get("torch_dtype", _TYPES[dtype]))
    tensors = {name: tensor.to(stored) for name, tensor in tensors.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    write_tokenizer(folder)
    return str(folder)


def dense_config(
    layers, hidden, inner, heads, kv_heads, head_dim, vocabulary, context, dtype, family="llama", **more
):
    """The parsed config of a model of these sizes."""
    sizes = {
        "num_hidden_layers": layers, "hidden_size": hidden, "intermediate_size": inner,
        "num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": head_dim,
        "vocab_size": vocabulary, "max_position_embeddings": context,
    }  # fmt: skip
    return parse_config(_tiny_config(family, dtype) | sizes | more, "tiny")


def write_tokenizer(folder):
    visible = [ord(letter) for letter in sorted(pre_tokenizers.ByteLevel.alphabet()) if ord(letter) < 256]
    hidden = [byte for byte in range(256) if byte not in visible]
    vocabulary = {chr(byte): byte for byte in visible} | {chr(256 + n): byte for n, byte in enumerate(hidden)}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|start|>", "<|end|>", "<|role|>"])
    tokenizer.add_tokens([AddedToken("<think>", normalized=False)])
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<|start|> $A", special_tokens=[("<|start|>", START)]
    )
    tokenizer.save(str(Path(folder, "tokenizer.json")))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<|start|>",
        "eos_token": "<|end|>",
        "chat_template": CHAT_TEMPLATE,
    }
    Path(folder, "tokenizer_config.json").write_text(json.dumps(settings))


def _tiny_config(family, dtype):
    return {
        "architectures": [_ARCHITECTURES[family]],
        "model_type": family,
        "num_hidden_layers": 2,
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 32 if family == "qwen3" else None,
        "vocab_size": VOCABULARY,
        "max_position_embeddings": 2048,
        "hidden_act": "silu",
        "rms_norm_eps": 1e-5,
        "rope_theta": 10000.0,
        "tie_word_embeddings": False,
        "torch_dtype": _TYPES[dtype],
        "bos_token_id": START,
        "eos_token_id": END,
    }


def _random_tensors(config, generator):
    hidden, inner, heads = config["hidden_size"], config["intermediate_size"], config["num_attention_heads"]
    head_dim = config.get("head_dim", hidden // heads)
    queries, keys = heads * head_dim, config.get("num_key_value_heads", heads) * head_dim
    attention_bias, mlp_bias = config.get("attention_bias"), config.get("mlp_bias")
    qkv_bias = attention_bias or config["model_type"] == "qwen2"
    tensors = {}

    def linear(name, outputs, inputs, bias=False):
        tensors[f"{name}.weight"] = torch.randn(outputs, inputs, generator=generator) * inputs**-0.5
        if bias:
            tensors[f"{name}.bias"] = torch.randn(outputs, generator=generator) * 0.2

    def norm(name, size, gain=1.0):
        tensors[f"{name}.weight"] = gain * (1 + 0.1 * torch.randn(size, generator=generator))

    for layer in (f"model.layers.{index}" for index in range(config["num_hidden_layers"])):
        norm(f"{layer}.input_layernorm", hidden, gain=1.3)
        norm(f"{layer}.post_attention_layernorm", hidden)
        for part, outputs in (("q", queries), ("k", keys), ("v", keys)):
            linear(f"{layer}.self_attn.{part}_proj", outputs, hidden, qkv_bias)
        linear(f"{layer}.self_attn.o_proj", hidden, queries, attention_bias)
        linear(f"{layer}.mlp.gate_proj", inner, hidden, mlp_bias)
        linear(f"{layer}.mlp.up_proj", inner, hidden, mlp_bias)
        linear(f"{layer}.mlp.down_proj", hidden, inner, mlp_bias)
        if config["model_type"] == "qwen3":
            norm(f"{layer}.self_attn.q_norm", head_dim, gain=1.3)
            norm(f"{layer}.self_attn.k_norm", head_dim, gain=1.3)
    norm("model.norm", hidden, gain=4.0)
    linear("model.embed_tokens", config["vocab_size"], hidden)
    if not config.get("tie_word_embeddings"):
        linear("lm_head", config["vocab_size"], hidden)
        tensors["model.embed_tokens.weight"] *= (
            hidden**0.5
        )  # a tied table this large would only echo its input
    return tensors
