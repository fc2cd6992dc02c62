"""Each family's checkpoints, as transformers saves them, against transformers in fp32."""

import json
import logging
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch

from ssd_kernels.numerics import Numerics
from ssd_kernels.registry import open_backend
from ssd_runtime import InputError
from ssd_runtime.checkpoint import locate
from ssd_runtime.checkpoint.locate import fetch, identify
from ssd_runtime.models import families
from ssd_runtime.spec import ModelSource
from ssd_runtime.steps.layerwise import LayerwisePass
from support.families import FAMILIES, family_checkpoint
from support.logits import CAPACITY, our_logits, target_runner, transformers_logits
from support.saved_forms import edit_json, edit_tensors

TOLERANCE = 2e-4
TOKENS = np.random.default_rng(0).integers(0, 256, 37).tolist()  # on three pages
WHOLE_CONTEXT = np.random.default_rng(0).integers(0, 256, CAPACITY.max_context).tolist()
SHORT, LONG = [1, 1.1, 1.2, 1.5, 2, 2.5], [1.5, 2, 4, 8, 12, 16]
WINDOW = {"use_sliding_window": True, "sliding_window": 5}


def longrope(original):
    scaling = {"type": "longrope", "short_factor": SHORT, "long_factor": LONG}
    return {"rope_scaling": scaling, "original_max_position_embeddings": original}


FORMS = {name: (name, {}) for name in FAMILIES} | {
    "mistral with no window": ("mistral", {"sliding_window": None, "head_dim": 24}),
    "mistral with a window of one": ("mistral", {"sliding_window": 1}),
    "ministral": (
        "ministral",
        {"sliding_window": 6, "head_dim": 16, "layer_types": ["full_attention", "sliding_attention"]},
    ),
    "phi-4": ("phi3", {"sliding_window": None, "partial_rotary_factor": 1.0, "tie_word_embeddings": True}),
    "longrope, short": ("phi3", longrope(CAPACITY.max_context)),
    "longrope, long": ("phi3", longrope(32)),
    "qwen2 with a late window": ("qwen2", WINDOW | {"max_window_layers": 1}),
    "qwen3 with an early window": (
        "qwen3",
        WINDOW | {"layer_types": ["sliding_attention", "full_attention"]},
    ),
    "qwen3_moe unnormalised": ("qwen3_moe", WINDOW | {"norm_topk_prob": False, "attention_bias": True}),
    "qwen3_moe every other layer": ("qwen3_moe", {"mlp_only_layers": [], "decoder_sparse_step": 2}),
    "mixtral with all experts active": ("mixtral", {"num_experts_per_tok": 4}),
    **{
        f"{name} as held in memory": (name, {"original_format": False})
        for name in ("gemma3", "mixtral", "qwen3_moe", "granitemoe")
    },
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @cache
    def save(form):
        family, settings = FORMS[form]
        folder = family_checkpoint(tmp_path_factory.mktemp("model"), family, **settings)
        return folder, transformers_logits(folder, TOKENS)

    return save


def agree(folder, expected, backend="cpu", ranks=1, tokens=TOKENS):
    with target_runner(folder, Numerics(backend), ranks) as runner:
        assert runner.backend.numerics.backend == backend
        np.testing.assert_allclose(our_logits(runner, tokens), expected, atol=TOLERANCE, rtol=0)


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize("form", FORMS)
def test_every_family_matches_transformers(saved, form, backend):
    folder, expected = saved(form)
    assert expected.std() > 1
    agree(folder, expected, backend)


@pytest.mark.parametrize(("form", "ranks"), [("phi3", 2), ("gemma3", 2), ("qwen3_moe", 2)])
def test_so_do_several_ranks(saved, form, ranks):
    agree(*saved(form), ranks=ranks)


@pytest.mark.parametrize("form", ["gemma3", "granitemoe"])
def test_so_does_a_pass_that_loads_one_layer_at_a_time(saved, form):
    folder, expected = saved(form)
    blocks = LayerwisePass(ModelSource(folder), open_backend(Numerics("cpu")), [TOKENS], [0]).logits()
    np.testing.assert_allclose(next(blocks), expected, atol=TOLERANCE, rtol=0)


def in_layers(part, **changes):
    def plant(config):
        specs = (
            each._replace(**{part: replace(getattr(each, part), **changes)}) for each in config.layer_specs
        )
        return replace(config, layer_specs=tuple(specs))

    return plant


FAULTS = {
    "no window": ("mistral", in_layers("attention", window=0)),
    "a window too long by one": ("mistral", in_layers("attention", window=12)),
    "a window on every layer": ("gemma3", in_layers("attention", window=7)),
    "one RoPE for all layers": ("gemma3", lambda c: in_layers("attention", rope=c.attention.rope)(c)),
    "the usual scale of scores": ("gemma3", in_layers("attention", scale=None)),
    "norms without their offset": ("gemma3", lambda c: replace(c, norm_offset=0)),
    "two norms swapped": (
        "gemma3",
        in_layers("mlp", norm="post_feedforward_layernorm", post_norm="pre_feedforward_layernorm"),
    ),
    "SiLU for GELU": ("gemma3", in_layers("mlp", activation="silu")),
    "unnormalised routing": ("mixtral", in_layers("mlp", normalise=False)),
    "one expert too few": ("granitemoe", in_layers("mlp", active=2)),
    "unscaled outputs": ("granitemoe", lambda c: replace(c, residual_scale=1)),
    "RoPE on whole heads": (
        "phi3",
        lambda c: in_layers("attention", rope=replace(c.attention.rope, fraction=1))(c),
    ),
}


def plant_in_configs(monkeypatch, plant):
    monkeypatch.setattr(families, "with_quantization", lambda config, _: plant(config))
    monkeypatch.setattr(locate, "_parsed", locate._parsed.__wrapped__)  # its cache has the sound config


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_fails_the_comparison(saved, monkeypatch, fault):
    form, plant = FAULTS[fault]
    folder, expected = saved(form)
    plant_in_configs(monkeypatch, plant)
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        agree(folder, expected)


@pytest.mark.parametrize("fault", [each for each in FAULTS if "norms" not in each])
def test_what_config_json_can_change_changes_the_fingerprint(saved, monkeypatch, fault):
    form, plant = FAULTS[fault]
    sound = identify(source := ModelSource(saved(form)[0]))
    plant_in_configs(monkeypatch, plant)
    assert identify(source) != sound


def test_dynamic_scaling_matches_transformers_on_a_text_that_fills_the_context(tmp_path, caplog):
    scaling = {"rope_type": "dynamic", "factor": 4.0}
    family_checkpoint(tmp_path, "llama", rope_scaling=scaling, max_position_embeddings=24)
    with caplog.at_level(logging.WARNING):
        agree(tmp_path, transformers_logits(tmp_path, WHOLE_CONTEXT), tokens=WHOLE_CONTEXT)
    assert "dynamic frequencies for long texts" in caplog.text and "above 24" in caplog.text


def test_gemmas_older_config_keys_and_defaults_mean_the_same(saved, tmp_path):
    newer = json.loads(Path(saved("gemma3")[0], "config.json").read_text())
    text = {
        key: each for key, each in newer["text_config"].items() if key in ("hidden_size", "intermediate_size")
    }
    text |= FAMILIES["gemma3"] | {"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 260}
    text |= {"max_position_embeddings": 2048}
    older = {"model_type": "gemma3", "text_config": text, "torch_dtype": "bfloat16", "eos_token_id": [257]}
    assert families.parse_config(older, "older") == families.parse_config(newer, "newer")


def test_a_mistral_with_layer_types_alternates_as_in_transformers(tmp_path):
    family_checkpoint(tmp_path, "mistral")
    edit_json(tmp_path / "config.json", layer_types=["full_attention", "sliding_attention"])
    agree(tmp_path, transformers_logits(tmp_path, TOKENS))


@pytest.mark.parametrize(
    ("family", "changes", "named"),
    [
        ("granitemoe", {"num_local_experts": 5}, r"input_linear\.weight.*\[6, 80, 64\]"),
        ("mixtral", {"num_local_experts": 3}, r"experts\.3\.w1"),
        ("mixtral", {"num_local_experts": 5}, r"lacks the tensor .*experts\.4\.w1"),
        ("mixtral", {"num_experts_per_tok": 5}, "num_experts_per_tok must be at most 4"),
        ("mixtral", {"num_local_experts": 513}, "num_local_experts must be at most 512"),
        ("phi3", {"num_key_value_heads": 4}, r"qkv_proj\.weight has the shape"),
        ("phi3", {"rope_scaling": longrope(32)["rope_scaling"]}, "short_factor must be a list of 8"),
        ("gemma3_text", {"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ("gemma3_text", {"layer_types": ["full_attention"]}, "one name for each"),
    ],
)
def test_a_config_that_does_not_fit_is_refused_by_name(tmp_path, family, changes, named):
    family_checkpoint(tmp_path, family, partial_rotary_factor=1.0)
    edit_json(tmp_path / "config.json", **changes)
    with pytest.raises(InputError, match=named):
        fetch(ModelSource(str(tmp_path)))


def in_fp8(tensors, skipped):
    """Stores the layers' matrices as Qwen's FP8 in blocks of 32, and returns them as floats."""
    tensors |= {name: each.float() for name, each in tensors.items()}  # mixed formats widen to this type
    floats = dict(tensors)
    for name, weight in list(tensors.items()):
        if ".layers." in name and weight.dim() == 2 and not any(each in name for each in skipped):
            rows, inputs = weight.shape
            scales = 2e-3 + 1e-3 * torch.arange(-(-rows // 32) * (inputs // 32)).view(
                -1, inputs // 32
            ).remainder(3)
            spread = scales.repeat_interleave(32, 0)[:rows].repeat_interleave(32, 1)
            tensors[name], tensors[f"{name}_scale_inv"] = (weight / spread).to(torch.float8_e4m3fn), scales
            floats[name] = tensors[name].float() * spread
    return floats


@pytest.mark.parametrize(
    ("family", "skipped", "listed", "ranks"),
    [
        ("qwen3_moe", [".gate."], ["mlp.gate"], 2),
        ("qwen3_moe", [".gate."], [], 1),
        ("qwen3_moe", [".gate.", "0.mlp.experts.5.down"], ["model.layers.0.mlp.experts.5.down_proj"], 2),
        ("mixtral", [], [], 1),
        ("granitemoe", ["router"], [], 1),
        ("phi3", [], [], 1),
        ("gemma3", ["vision", "1.mlp.down"], ["language_model.model.layers.1.mlp.down_proj"], 1),
    ],
)
def test_a_quantised_checkpoint_matches_its_weights_as_floats(tmp_path, family, skipped, listed, ranks):
    folder, floats = family_checkpoint(tmp_path / "fp8", family), {}
    edit_tensors(folder, lambda tensors: floats.update(in_fp8(tensors, skipped)))
    fp8 = {"quant_method": "fp8", "weight_block_size": [32, 32], "modules_to_not_convert": listed}
    edit_json(Path(folder, "config.json"), quantization_config=fp8)
    edit_tensors(
        plain := family_checkpoint(tmp_path / "floats", family), lambda tensors: tensors.update(floats)
    )
    agree(folder, transformers_logits(plain, TOKENS), ranks=ranks)
