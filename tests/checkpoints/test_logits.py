"""Our forward pass against transformers in fp32."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from ssd_kernels.numerics import Numerics
from ssd_runtime.checkpoint.locate import fetch
from ssd_runtime.checkpoint.tokenizer import Tokenizer
from ssd_runtime.models.families import parse_config
from ssd_runtime.models.rope import rope_table
from ssd_runtime.spec import ModelSource
from support.checkpoints import make_checkpoint
from support.logits import our_logits, target_runner, transformers_logits
from support.saved_forms import edit_json, edit_tensors, shard

TOLERANCE = 2e-4  # absolute, on logits that spread over about 25
TOKENS = np.random.default_rng(0).integers(0, 256, 37).tolist()
ORIGINAL = "original_max_position_embeddings"
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0}
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
TIED = {"tie_word_embeddings": True}


def resave(folder):
    """As this release of transformers writes it: rope_parameters, dtype, and shards."""
    model = LlamaForCausalLM.from_pretrained(folder)
    (folder / "model.safetensors").unlink()
    model.save_pretrained(folder, max_shard_size="60KB")
    assert "rope_parameters" in json.loads((folder / "config.json").read_text())


def tensors(change):
    return lambda folder: edit_tensors(folder, change)


def config(**changes):
    return lambda folder: edit_json(folder / "config.json", **changes)


FORMS = {
    "llama": ({}, None),
    "llama with biases": ({"attention_bias": True, "mlp_bias": True}, None),
    "qwen2": (
        {"family": "qwen2", "sliding_window": 4, "use_sliding_window": False, "max_window_layers": 0},
        None,
    ),
    "qwen3": ({"family": "qwen3"}, None),
    "qwen3 with biases, tied": ({"family": "qwen3", "attention_bias": True, **TIED}, None),
    "fp16": ({"dtype": "fp16"}, None),
    "fp32": ({"dtype": "fp32"}, None),
    "fp32 declared as bf16": ({"dtype": "fp32"}, config(torch_dtype="bfloat16")),
    "fp32 norms": (
        {},
        tensors(lambda t: t.update({k: v.float() * 1.001 for k, v in t.items() if v.dim() == 1})),
    ),
    "shards": ({"family": "qwen2"}, shard),
    "tied": (TIED, None),
    "tied, both stored": (TIED, tensors(lambda t: t.update({HEAD: t[EMBEDDING]}))),
    "tied, only the head stored": (TIED, tensors(lambda t: t.update({HEAD: t.pop(EMBEDDING)}))),
    "declared tied, trained apart": ({}, config(**TIED)),
    "stored frequencies": (
        {},
        tensors(lambda t: t.update({"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)})),
    ),
    "free head_dim": ({"head_dim": 24}, None),
    "no KV grouping": ({"num_key_value_heads": None}, None),
    "odd sizes": ({"hidden_size": 72, "intermediate_size": 100, "vocab_size": 261}, None),
    "linear": ({"rope_scaling": {"type": "linear", "factor": 3.0}}, None),
    "dynamic": ({"rope_scaling": {"type": "dynamic", "factor": 3.0}, "max_position_embeddings": 64}, None),
    "llama3": ({"rope_scaling": LLAMA3 | {ORIGINAL: 32}}, None),
    "yarn": ({"family": "qwen2", "rope_scaling": YARN | {ORIGINAL: 512}}, None),
    "saved by transformers": ({"rope_theta": 500.0, "rope_scaling": LLAMA3 | {ORIGINAL: 32}}, resave),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_saved_form_matches_transformers(tmp_path, form):
    settings, rewrite = FORMS[form]
    make_checkpoint(tmp_path, **settings)
    if rewrite:
        rewrite(tmp_path)
    expected = transformers_logits(tmp_path, TOKENS)
    for backend in ("reference", "cpu"):
        with target_runner(tmp_path, Numerics(backend)) as runner:
            assert runner.backend.numerics.backend == backend
            np.testing.assert_allclose(our_logits(runner, TOKENS), expected, atol=TOLERANCE, rtol=0)


@pytest.fixture(scope="module")
def smollm2():
    source = ModelSource("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokens = Tokenizer.load(source).encode(
        "The sky is blue because air scatters short waves more than long ones."
    )
    return fetch(source), tokens, transformers_logits(fetch(source), tokens)


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_smollm2_matches_transformers(smollm2, backend):
    folder, tokens, expected = smollm2
    with target_runner(folder, Numerics(backend)) as runner:
        np.testing.assert_allclose(our_logits(runner, tokens), expected, atol=1e-3, rtol=0)


def test_smollm2_in_bf16_is_no_further_from_fp32_than_transformers_in_bf16(smollm2):
    folder, tokens, expected = smollm2
    with target_runner(folder, Numerics("cpu", "bf16", "bf16")) as runner:
        error = np.abs(our_logits(runner, tokens) - expected)
    assert error.max() < 1 and error.mean() < 0.1
    assert error.mean() < np.abs(transformers_logits(folder, tokens, torch.bfloat16) - expected).mean()


@pytest.mark.parametrize(
    "scaling",
    [
        None,
        {"rope_type": "linear", "factor": 2.5},
        LLAMA3 | {ORIGINAL: 8192},
        LLAMA3 | {ORIGINAL: 8192, "factor": 32.0},
        YARN | {ORIGINAL: 32768},
        YARN | {ORIGINAL: 32768, "attention_factor": 0.9, "beta_fast": 16.0, "beta_slow": 2.0},
        YARN | {ORIGINAL: 32768, "mscale": 1.0, "mscale_all_dim": 0.7, "truncate": False},
    ],
)
def test_rope_tables_match_transformers_at_real_sizes(tmp_path, scaling):
    values = json.loads(Path(make_checkpoint(tmp_path), "config.json").read_text())
    values |= {"head_dim": 128, "rope_theta": 5e5, "max_position_embeddings": 131072, "rope_scaling": scaling}
    ours = rope_table(parse_config(values, "tiny").attention, 4099, 4099)
    cos, sin = LlamaRotaryEmbedding(LlamaConfig(**values))(torch.zeros(1), torch.arange(4099)[None])
    torch.testing.assert_close(ours, torch.cat([cos[0, :, :64], sin[0, :, :64]], 1), atol=1e-5, rtol=0)
    assert torch.equal(ours[:33], rope_table(parse_config(values, "tiny").attention, 33, 33))


def test_random_weights_stay_finite_in_fp16_at_depth(tmp_path):
    make_checkpoint(tmp_path, dtype="fp16", family="qwen3")
    edit_json(tmp_path / "config.json", num_hidden_layers=80)
    with target_runner(tmp_path, Numerics("cpu", "fp16", "fp16"), weights="random") as runner:
        assert our_logits(runner, TOKENS[:8]).std() == pytest.approx(1, rel=0.2)
