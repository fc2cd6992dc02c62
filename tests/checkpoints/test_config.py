import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ssd_runtime import InputError
from ssd_runtime.checkpoint.locate import read_config
from ssd_runtime.models.families import parse_config
from ssd_runtime.models.layers.attention import Rope
from ssd_runtime.spec import ModelSource
from support.checkpoints import make_checkpoint
from support.saved_forms import edit_json

REAL = Path(__file__).resolve().parents[2].parent / "shared" / "model-configs"
needs_real = pytest.mark.skipif(not REAL.is_dir(), reason="the real models' configs are not here")
BASE = {
    "architectures": ["Qwen2ForCausalLM"],
    "model_type": "qwen2",
    "num_hidden_layers": 4,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 300,
    "max_position_embeddings": 1024,
    "rope_theta": 500.0,
    "torch_dtype": "bfloat16",
    "eos_token_id": 7,
}


def parse(**changes):
    return parse_config(BASE | changes, "tiny")


def read(folder, content):
    (folder / "config.json").write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_config(ModelSource(str(folder)))


# Layers, hidden size, heads, KV heads, head_dim, context, and the billions of weights on the model's card.
@needs_real
@pytest.mark.parametrize(
    ("name", "sizes", "billions", "rope", "end_tokens"),
    [
        ("Llama-3.1-70B-Instruct", (80, 8192, 64, 8, 128, 131072), 70.6, "llama3", (128001, 128008, 128009)),
        ("Llama-3.1-8B", (32, 4096, 32, 8, 128, 131072), 8.03, "llama3", (128001,)),
        ("Llama-3.2-1B-Instruct", (16, 2048, 32, 8, 64, 131072), 1.24, "llama3", (128001, 128008, 128009)),
        ("Qwen2.5-0.5B-Instruct", (24, 896, 14, 2, 64, 32768), 0.494, "default", (151645,)),
        ("Qwen2.5-72B-Instruct", (80, 8192, 64, 8, 128, 32768), 72.7, "default", (151645,)),
        ("Qwen3-0.6B", (28, 1024, 16, 8, 128, 40960), 0.596, "default", (151645,)),
        ("Qwen3-32B", (64, 5120, 64, 8, 128, 40960), 32.8, "default", (151645,)),
        ("Qwen3-30B-A3B", (48, 2048, 32, 4, 128, 40960), 30.5, "default", (151645,)),
    ],
)
def test_real_configs_give_the_right_dimensions(tmp_path, name, sizes, billions, rope, end_tokens):
    c = read(tmp_path, (REAL / f"{name}.json").read_bytes())
    assert (c.layers, c.hidden, c.heads, c.kv_heads, c.head_dim, c.context) == sizes
    assert c.rounded("int8", "int8").shapes().weight_bytes / 1e9 == pytest.approx(billions, rel=0.005)
    assert (c.attention.rope.kind, c.end_tokens) == (rope, end_tokens)
    assert c.attention.rope.theta == (5e5 if name.startswith("Llama") else 1e6)
    assert (c.attention.qkv_bias, c.attention.head_norm) == (
        name.startswith("Qwen2"),
        name.startswith("Qwen3"),
    )


@needs_real
def test_a_mixture_of_experts_reads_its_active_weights_for_one_row_and_all_for_many(tmp_path):
    shapes = read(tmp_path, (REAL / "Qwen3-30B-A3B.json").read_bytes()).shapes()
    unread = shapes.embedding.nbytes
    assert (shapes.streamed_bytes + unread) / 2e9 == pytest.approx(3.3, abs=0.06)
    assert shapes.bytes_read(1000) + unread == pytest.approx(shapes.weight_bytes)


def test_a_window_bounds_the_kv_that_is_read_but_not_what_is_kept():
    shapes = parse(use_sliding_window=True, sliding_window=10, max_window_layers=1).shapes()
    assert [each.key for each in shapes.attention_calls] == ["attention/4x2x16", "attention/4x2x16/window10"]
    assert shapes.kv_bytes_per_token("bf16") == parse().shapes().kv_bytes_per_token("bf16") == 4 * 128
    assert shapes.kv_bytes_read(100, "bf16") == (100 + 3 * 10) * 128


@pytest.mark.parametrize(
    ("model_type", "lacking"),
    [
        ("deepseek_v3", "latent attention and shared experts"),
        ("qwen3_next", "linear attention and shared experts"),
        ("qwen3_5", "linear attention"),
        ("granitemoehybrid", "state-space layers"),
        ("qwen2_moe", "shared experts"),
        ("t5", "an encoder"),
    ],
)
def test_other_architectures_are_refused_with_what_they_need_and_what_can_run(model_type, lacking):
    from transformers import AutoConfig

    with pytest.raises(InputError, match=f"'{model_type}'. with .*{lacking}.*Llama.*Mixtral.*Gemma3"):
        parse_config(json.loads(AutoConfig.for_model(model_type).to_json_string(use_diff=False)), "tiny")


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}, "GPT2LMHeadModel"),
        ({"model_type": "gemma2", "architectures": None}, "gemma2"),
        ({"architectures": ["Qwen2ForSequenceClassification"]}, "Qwen2ForSequenceClassification"),
        ({"model_type": None, "architectures": None}, "no model_type"),
        ({"quantization_config": {"quant_method": "awq", "bits": 3}}, "awq"),
        ({"quantization": {"bits": 4}}, "quantisation"),
        ({"torch_dtype": "float8_e4m3fn"}, "float8_e4m3fn"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"rope_scaling": {"rope_type": "ntk", "factor": 2}}, "ntk"),
        ({"rope_scaling": {"factor": 2}}, "rope_type"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8}}, "low_freq_factor"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 5}}}, "different layers"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"use_sliding_window": True, "sliding_window": -1, "max_window_layers": 2}, "sliding_window"),
        ({"layer_types": ["linear_attention"] * 4}, "linear_attention"),
        ({"hidden_size": None}, "lacks hidden_size"),
        ({"hidden_size": 64.5}, "hidden_size must be a whole number"),
        ({"num_hidden_layers": True}, "num_hidden_layers"),
        ({"num_hidden_layers": 10**9}, "at most 4096"),
        ({"num_key_value_heads": 3}, "divisor"),
        ({"tie_word_embeddings": "false"}, "true or false"),
        ({"eos_token_id": "</s>"}, "eos_token_id"),
    ],
)
def test_what_cannot_be_run_is_refused_by_name(changes, named):
    with pytest.raises(InputError, match=named) as refusal:
        parse(**changes)
    assert "tiny" in str(refusal.value)


@pytest.mark.parametrize(
    "changes",
    [
        {"use_sliding_window": False, "sliding_window": 8, "max_window_layers": 0},
        {"use_sliding_window": True, "sliding_window": None, "max_window_layers": 0},
        {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 4},
        {"use_sliding_window": True, "sliding_window": 1024, "max_window_layers": 0},
        {"rope_theta": None, "rope_parameters": {"rope_type": "default", "rope_theta": 500}},
        {"rope_scaling": None, "head_dim": None, "quantization_config": None},
        {"torch_dtype": None, "dtype": "bfloat16"},
        {"hidden_size": 64.0, "eos_token_id": [7.0, 7, 300]},
        {"architectures": None},
        {"model_type": None},
        {"auto_map": {"AutoModelForCausalLM": "modeling.Custom"}},
    ],
)
def test_other_spellings_mean_the_same(changes):
    assert parse(**changes) == parse()


def test_both_forms_of_rope_scaling_are_read():
    older = parse(rope_scaling={"type": "linear", "factor": 4})
    newer = parse(rope_theta=None, rope_parameters={"rope_type": "linear", "factor": 4, "rope_theta": 500})
    assert older.attention.rope == newer.attention.rope == Rope(500, "linear", {"factor": 4})


def test_yarn_extends_the_context():
    yarn = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
    assert parse(rope_scaling=yarn).context == 4096


@pytest.mark.parametrize(("in_config", "expected"), [(None, (9, 11)), (7, (7, 9, 11)), ([11, 5], (11, 5, 9))])
def test_end_tokens_come_from_both_files(tmp_path, in_config, expected):
    edit_json(tmp_path / "generation_config.json", eos_token_id=[9, 11])
    assert read(tmp_path, json.dumps(BASE | {"eos_token_id": in_config})).end_tokens == expected


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_files_as_editors_save_them(tmp_path, encoding):
    text = json.dumps(BASE, indent="\t", sort_keys=True).replace("\n", "\r\n") + "\r\n\r\n"
    assert read(tmp_path, text.encode(encoding)) == parse()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{\n"a": 1,\n"b" 2}', "line 3"),
        ("", "not valid JSON"),
        ("[1]", "JSON object"),
        ('{"vocab_size": 1, "vocab_size": 2}', "'vocab_size' two different values"),
        pytest.param("[" * 200_000, "nested too deeply", id="deep"),
    ],
)
def test_damaged_json_names_the_file_and_the_cause(tmp_path, text, cause):
    with pytest.raises(InputError, match=rf"config\.json.*{cause}"):
        read(tmp_path, text)


def test_an_oversized_config_is_refused_unread(tmp_path):
    with (tmp_path / "config.json").open("wb") as file:
        file.truncate(101 * 2**20)
    with pytest.raises(InputError, match="100 MiB"):
        read_config(ModelSource(str(tmp_path)))


def test_the_stored_type_wins_over_the_declared_one(tmp_path):
    source = ModelSource(make_checkpoint(tmp_path, dtype="fp16"))
    edit_json(tmp_path / "config.json", torch_dtype="float32")
    assert read_config(source).dtype == "fp16"
    assert read_config(replace(source, weights="random")).dtype == "fp32"


def test_configs_and_tokenizers_load_without_torch_or_transformers(tmp_path):
    script = (
        "import sys; from ssd_runtime.spec import ModelSource; "
        "from ssd_runtime.checkpoint import locate, tokenizer; source = ModelSource(sys.argv[1]); "
        "locate.identify(source); tokenizer.Tokenizer.load(source); "
        "print({'torch', 'transformers', 'huggingface_hub'} & set(sys.modules))"
    )
    command = [sys.executable, "-c", script, make_checkpoint(tmp_path)]
    assert subprocess.check_output(command, text=True).strip() == "set()"


ROPE_KEYS = ["factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings", "mscale"]
ROPE_KEYS += ["mscale_all_dim", "beta_fast", "truncate", "rope_theta", "attention_factor"]
KEYS = [
    *BASE,
    "head_dim",
    "dtype",
    "layer_types",
    "sliding_window",
    "use_sliding_window",
    "quantization_config",
]
scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4)
values = scalars | st.lists(scalars, max_size=2) | st.dictionaries(st.text(max_size=2), scalars, max_size=2)


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(
    st.dictionaries(st.sampled_from(KEYS), values, max_size=2),
    st.sampled_from(["default", "linear", "llama3", "yarn", "dynamic", "longrope"]),
    st.dictionaries(st.sampled_from(ROPE_KEYS), values, max_size=2),
)
def test_any_config_is_usable_or_refused_clearly(changes, kind, scaling):
    scaling = {"rope_type": kind, "factor": 2, "low_freq_factor": 1, "high_freq_factor": 4} | scaling
    try:
        config = parse(**changes, rope_scaling=scaling)
    except InputError as error:
        assert "tiny" in str(error)
    else:
        assert config.splits_over(1) and config.shapes().weight_bytes > 0 and config.head_dim % 2 == 0
        assert all(0 <= token < config.vocabulary for token in config.end_tokens)
