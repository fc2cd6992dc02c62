import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from huggingface_hub import try_to_load_from_cache

from ssd_kernels.formats import ROUNDED
from ssd_runtime.checkpoint.locate import read_config
from ssd_runtime.hardware.binding import assign
from ssd_runtime.hardware.machine import GIB
from ssd_runtime.hardware.memory import Resident
from ssd_runtime.hardware.probe import probe_machine
from ssd_runtime.models.families import parse_config
from ssd_runtime.placement import Placement
from ssd_runtime.policy import Strategy
from ssd_tune.plan import Demand, Figures, make_plan
from ssd_tune.plan.calibration import KERNELS, fit_for
from ssd_tune.plan.figures import CPU_MULTIPLY_GAINS, HOST_SECONDS, gpu_times
from ssd_tune.plan.presets import suggested_draft
from ssd_tune.plan.proposals import grown_round
from ssd_tune.plan.roofline import Traffic, timers
from ssd_tune.plan.sheets import gpu_sheet
from ssd_tune.settings import ModelSettings
from support.nvml import FakeGpu, FakeNvml, h100_node, install, install_host, mig_node, no_driver
from support.sketches import preset_sources

PAPER_AR = 54.7


@pytest.fixture(autouse=True)
def _plain_host(monkeypatch):
    install_host(monkeypatch, cores=16, memory_gib=64)
    install(monkeypatch, no_driver())


def plan_for(preset, figures=None, **demand):
    plan = make_plan(*map(read_config, preset_sources(preset)), probe_machine(), Demand(**demand), figures)
    return {str(option.placement): option for option in plan.options}


def named(entries):
    return {entry["name"]: entry for entry in entries}


def test_llama_70b_on_eight_h100(cli):
    plan = cli("plan", "model=llama3-70b", "hardware=8xh100", "json=true").json
    options, rejected = named(plan["options"]), named(plan["rejected"])
    ssd = options["4 GPUs + 1 GPU"]
    assert (ssd["mode"], ssd["replicas"], ssd["idle_gpus"], ssd["node_speed"]) == ("ssd", 1, 3, ssd["speed"])
    assert [round(each["weights"] / GIB, 1) for each in ssd["memory"]] == [32.9] * 4 + [2.3]
    assert "of memory on GPU 0 (131.4 GiB of it weights)" in rejected["1 GPU"]["reason"]
    assert not any(name.startswith("1 GPU") for name in options)
    assert options["4 GPUs"]["speed"] == pytest.approx(PAPER_AR, rel=0.3)
    assert options["4 GPUs"]["node_speed"] == 2 * options["4 GPUs"]["speed"]
    assert options["8 GPUs, shared"]["mode"] == "sd"
    assert ssd["speed"] > options["4 GPUs, shared"]["speed"] > options["4 GPUs"]["speed"]
    assert plan["predicted"]


def test_the_table_says_that_it_predicts_and_imports_no_torch():
    script = (
        "import sys; from ssd_tune.cli.main import main;"
        "main(['plan', 'model=llama3-70b', 'hardware=8xh100']);"
        "print('loaded', {'torch', 'transformers', 'optuna'} & set(sys.modules))"
    )
    out = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    for text in (
        "not measurements",
        "4 GPUs + 1 GPU",
        'Rejected: "1 GPU" needs',
        "86% of the stated",
        "loaded set()",
    ):
        assert text in out


@pytest.mark.parametrize(
    ("hardware", "model", "offered"),
    [
        ("8xa100", "qwen2.5-72b", "4 GPUs + 1 GPU"),
        ("8xh200", "llama3-70b", "2 GPUs + 1 GPU"),
        ("8xb200", "llama3-70b", "1 GPU + 1 GPU"),
        ("8xl4", "llama3-8b", "1 GPU + 1 GPU"),
        ("4xl40s", "llama3-70b", "4 GPUs, shared"),
        ("1xh100", "qwen3-32b", "1 GPU + 15 cores"),
        ("2xrtx4090", "llama3-8b", "1 GPU + 1 GPU"),
        ("local", "smollm2", "14 cores + 2 cores"),
    ],
)
def test_each_described_machine(cli, hardware, model, offered):
    assert (
        named(cli("plan", f"model={model}", f"hardware={hardware}", "json=true").json["options"])[offered][
            "speed"
        ]
        > 1
    )


@pytest.mark.parametrize(
    ("model", "hardware", "form", "gigabytes", "with_a_draft_gpu"),
    [
        ("llama3-70b", "4xl40s", "bf16", 141.1, set()),
        ("llama3-70b-fp8", "4xl40s", "fp8", 72.7, {2}),
        ("llama3-70b-awq", "4xl40s", "int4-g128-fp16-z", 40.0, {1, 2}),
        ("llama3-70b", "2xh100", "bf16", 141.1, set()),
        ("llama3-70b-fp8", "2xh100", "fp8", 72.7, {1}),
        ("llama3-70b-awq", "2xh100", "int4-g128-fp16-z", 40.0, {1}),
    ],
)
def test_a_quantised_70b_leaves_a_gpu_for_the_draft(cli, model, hardware, form, gigabytes, with_a_draft_gpu):
    plan = cli("plan", f"model={model}", f"hardware={hardware}", "json=true").json
    assert plan["weights"]["target"] == {
        "formats": [form],
        "bytes": pytest.approx(gigabytes * 1e9, rel=0.002),
    }
    ssd = [each for each in plan["options"] if each["placement"]["draft"] == "gpu" and each["mode"] == "ssd"]
    assert {each["placement"]["ranks"] for each in ssd} == with_a_draft_gpu
    assert ("would leave a GPU for the draft" in (plan["rounding_advice"] or "")) == (not ssd)


def test_the_advised_rounding_does_what_is_said_of_it(cli):
    words = "plan", "model=llama3-70b", "hardware=4xl40s"
    assert "add model.quantize=int8." in " ".join(cli(*words).out.split())
    text = " ".join(cli(*words, "model.quantize=int8").out.split())
    assert "2 GPUs + 1 GPU SSD" in text and "add model.quantize" not in text
    assert "Instruct (rounded to int8)" in text and f"Weights: target {ROUNDED['int8']}, " in text
    refusal = cli("plan", "model=llama3-70b", "hardware=1xh100", "hardware.gpu_memory_gib=48").err
    assert "In 4 bits it would fit" in refusal and "model.quantize=int4" in refusal
    own = cli("plan", "model=llama3-70b", "model.draft=self", "hardware=1xh100").err
    assert "it would fit: add model.quantize=int8" in own  # a quantised checkpoint cannot draft for itself
    assert "model.quantize" not in cli("plan", "model=llama3-70b-fp8", "hardware=2xrtx4090").err


def test_a_degree_that_would_cut_the_groups_is_rejected_with_the_cause(monkeypatch):
    install(monkeypatch, h100_node())
    source = preset_sources("llama3-70b-awq")[0]
    config = json.loads(source.config_json) | {"intermediate_size": 231 * 128}
    target = read_config(replace(source, config_json=json.dumps(config)))
    plan = make_plan(target, None, probe_machine())
    assert {each.placement.ranks for each in plan.options} == {1, 2, 4}
    (rejected,) = plan.rejected
    assert rejected.placement.ranks == 8 and "3696 inputs of the down projection" in rejected.reason


@pytest.mark.parametrize(
    ("form", "activations"),
    [("fp8", "float"), ("int8", "int16"), ("int4-g128-fp16-z", "int16"), ("int4-g64-fp16-z-a8", "int8")],
)
def test_integer_weights_multiply_faster_on_cores_and_not_on_a_gpu(monkeypatch, form, activations):
    install(monkeypatch, h100_node(1))
    floats, machine = read_config(preset_sources("llama3-8b")[0]), probe_machine()

    def gain(placement):
        models = (Resident(each, "bf16") for each in (floats, floats.rounded(form, form)))
        work = None, Traffic(1, 1, 0), Figures()
        slow, fast = (timers(assign(placement, machine), each, *work)[0].seconds(10**6) for each in models)
        return slow / fast

    assert gain(Placement("cpu", 1, 4)) == pytest.approx(CPU_MULTIPLY_GAINS[activations], rel=0.01)
    assert gain(Placement("gpu", 1)) == pytest.approx(1)


def test_a_machine_that_is_too_small(cli):
    result = cli("plan", "model=llama3-70b", "hardware=2xrtx4090")
    assert result.status == 2
    for text in (
        "weights are 131.4 GiB",
        "On 2 GPUs it needs",
        "2 x NVIDIA GeForce RTX 4090 (free: 24.0 GiB)",
    ):
        assert text in result.err
    assert result.err.endswith("fit: granite-1b-a400m, llama3-70b-awq, llama3-8b, smollm2-360m, smollm2.\n")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["hardware.gpus=4"], "reads this one"),
        (["hardware=8xh100", "hardware.gpus=99"], "at most 16"),
        (["hardware=8xh100", "hardware.gpu=Future"], "Future is not listed. State hardware.gpu_memory_gib"),
        (["hardware=8xh100", "hardware.gpu=X", "hardware.gpu_memory_gib=9", "hardware.gpu_tflops=9"], "both"),
        (["hardware=8xh100", "hardware.gpu_gb_per_s=0"], "hardware.gpu_gb_per_s must be"),
        (["hardware=8xh100", "hardware.gpus=0", "hardware.link_gb_per_s=9"], "the machine has none"),
        (["max_devices=0"], "max_devices must be"),
        (["max_context=0"], "max_context must be"),
        (["acceptance=75"], "at most 1"),
        (["copied=1"], "at most 0.9"),
        (["bringup=absent.json"], "absent.json"),
    ],
)
def test_bad_settings(cli, words, message):
    result = cli("plan", "model=smollm2", *words)
    assert result.status == 2
    assert message in result.err


def test_cpu_candidates(monkeypatch):
    install_host(monkeypatch, cores=2)
    assert set(plan_for("smollm2")) == {"2 cores", "2 cores, shared", "1 core + 1 core"}
    assert {name: each.replicas for name, each in plan_for("smollm2", max_devices=1).items()} == {
        "1 core": 2,
        "1 core, shared": 2,
    }
    install_host(monkeypatch, cores=8, numa_nodes=((0, 1, 2, 3), (4, 5, 6, 7)))
    assert {"2 x 4 cores, shared", "4 cores, shared", "7 cores + 1 core"} < set(plan_for("smollm2"))


def test_replicas_are_bounded_by_the_hosts_memory():
    assert plan_for("llama3-8b", max_devices=1)["1 core"].replicas == 3


def test_a_cap_on_gpus(monkeypatch):
    install(monkeypatch, h100_node())
    options = plan_for("llama3-70b", max_devices=4).values()
    assert {each.placement.gpus for each in options} == {2, 3, 4}


def test_a_busy_gpu_and_mig(monkeypatch):
    install(monkeypatch, h100_node()).gpus[1].processes = {9: 70 * GIB}
    options = plan_for("llama3-70b")
    assert "8 GPUs" not in options
    assert (options["4 GPUs"].gpus, options["4 GPUs"].replicas) == ((0, 2, 3, 4), 1)
    whole = plan_for("llama3-8b")["1 GPU"].speed
    install(monkeypatch, mig_node())
    options = plan_for("llama3-8b")
    assert set(options) == {"1 GPU", "1 GPU, shared", "1 GPU + 15 cores"}
    reading = 15e9 / gpu_times("H100", Figures()).bandwidth  # half the bandwidth doubles it
    assert 1 / options["1 GPU"].speed == pytest.approx(1 / whole + reading, rel=0.01)


def test_pcie_is_predicted_slower_than_nvlink(monkeypatch):
    install(monkeypatch, h100_node(4))
    linked = plan_for("llama3-70b")["4 GPUs"].speed
    install(monkeypatch, FakeNvml(FakeGpu() for _ in range(4)))
    assert plan_for("llama3-70b")["4 GPUs"].speed < 0.9 * linked


def test_another_gpus_name_brings_its_memory(cli):
    plan = cli("plan", "model=smollm2", "hardware=8xh100", "hardware.gpu=NVIDIA H200", "json=true").json
    assert plan["machine"]["gpus"][0]["memory_total"] == pytest.approx(143771 * 2**20, rel=0.001)


def test_a_file_states_any_gpus_rates(cli, tmp_path):
    def speeds(text):
        (tmp_path / "rack.yaml").write_text(f"gpus: 4\nlink: pcie-host\ncores: 32\nmemory_gib: 256\n{text}")
        words = "plan", "model=llama3-8b", f"hardware={tmp_path}/rack.yaml", "concurrency=32", "json=true"
        return {each["name"]: each["speeds"]["ar"] for each in cli(*words).json["options"]}

    unlisted = "gpu: Future\ngpu_memory_gib: 24\ngpu_gb_per_s: 936\ngpu_tflops: 71\n"
    stated = speeds(unlisted)
    assert stated == pytest.approx(speeds("gpu: NVIDIA GeForce RTX 3090"))
    faster, later = speeds(f"{unlisted}link_gb_per_s: 25"), speeds(f"{unlisted}link_latency_us: 500")
    assert faster["1 GPU"] == stated["1 GPU"] == later["1 GPU"]
    assert faster["4 GPUs"] > 2 * stated["4 GPUs"] > 3 * later["4 GPUs"]


def test_an_unlisted_gpu_is_predicted_only_from_measured_figures(monkeypatch, cli, tmp_path):
    install(monkeypatch, FakeNvml([FakeGpu("NVIDIA Future")]))
    assert plan_for("llama3-8b")["1 GPU"].speed is None
    assert "unknown" in cli("plan", "model=llama3-8b").out
    figures = Figures(gpu_bandwidth=1e12, gpu_flops=1e15)
    (tmp_path / "bringup.json").write_text(json.dumps({"figures": vars(figures)}))
    options = named(cli("plan", "model=llama3-8b", f"bringup={tmp_path}", "json=true").json["options"])
    streamed, fit = 2 * (8.03e9 - 128256 * 4096) + 512 * 2**17, fit_for("Future", KERNELS)
    fixed = HOST_SECONDS + (32 * 6 + 2) * fit.product_seconds + 32 * fit.attention_seconds
    assert options["1 GPU"]["speed"] == pytest.approx(1 / (streamed / 1e12 + fixed), rel=0.001)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"figures": ', "line 1, column 13: not valid JSON"),
        ('{"figures": {"gpu_flops": 1, "gpu_flops": 2}}', "'gpu_flops' appears twice"),
        ('{"figures": {"gpu_flops": NaN}}', "not a finite number"),
        ('{"figures": {"gpu_flops": 0}}', "figures.gpu_flops"),
        ("[]", "holds no measured figures"),
    ],
)
def test_a_damaged_bringup_file_is_refused_with_its_cause(cli, tmp_path, text, message):
    (tmp_path / "bringup.json").write_text(text)
    result = cli("plan", "model=smollm2", f"bringup={tmp_path}")
    assert (result.status, message in result.err) == (2, True), result.err


@pytest.mark.parametrize(
    ("name", "gigabytes"),
    [
        ("NVIDIA H100 PCIe", 2000),
        ("NVIDIA GH200 480GB", 4000),
        ("NVIDIA L4", 300),
        ("NVIDIA A100-SXM4-40GB", 1555),
    ],
)
def test_sheets_tell_similar_names_apart(name, gigabytes):
    assert gpu_sheet(name).bandwidth == gigabytes * 1e9


@pytest.mark.parametrize(
    ("preset", "files"),
    [
        ("llama3-70b", ("Llama-3.1-70B-Instruct", "Llama-3.2-1B-Instruct")),
        ("llama3-8b", ("Llama-3.1-8B", "Llama-3.2-1B-Instruct")),
        ("qwen3-32b", ("Qwen3-32B", "Qwen3-0.6B")),
        ("qwen3-30b-a3b", ("Qwen3-30B-A3B", "Qwen3-0.6B")),
        ("qwen2.5-72b", ("Qwen2.5-72B-Instruct", "Qwen2.5-0.5B-Instruct")),
    ],
)
def test_presets_hold_the_published_dimensions(shared, preset, files):
    for source, name in zip(preset_sources(preset), files, strict=True):
        published = parse_config(json.loads((shared / "model-configs" / f"{name}.json").read_text()), name)
        ours = read_config(source)
        # One copy is of the base model, which has fewer end tokens, and one was saved again in fp32.
        assert set(published.end_tokens) <= set(ours.end_tokens)
        assert ours == replace(published, dtype="bf16", end_tokens=ours.end_tokens)


@pytest.mark.parametrize("preset", ["smollm2", "smollm2-360m", "granite-1b-a400m"])
def test_small_presets_hold_the_hubs_dimensions(preset):
    for source in preset_sources(preset):
        if not isinstance(path := try_to_load_from_cache(source.name, "config.json"), str):
            pytest.skip(f"{source.name} is not downloaded")
        assert read_config(source) == parse_config(json.loads(Path(path).read_text()), source.name)


def test_a_tree_leads_where_rows_are_cheap_and_not_where_they_are_dear(monkeypatch):
    on_cores = plan_for("smollm2", concurrency=8, max_devices=2)["2 cores, shared"]
    assert on_cores.proposals["tree"].speed < on_cores.speeds["sd"]
    install(monkeypatch, h100_node())
    on_gpus = plan_for("llama3-70b")["4 GPUs, shared"]
    assert on_gpus.proposals["tree"].speed > on_gpus.proposals["confidence"].speed > on_gpus.speeds["sd"]
    assert on_gpus.proposals["tree"].rows_per_round > on_cores.proposals["tree"].rows_per_round


@pytest.mark.parametrize("acceptance", [0, 0.5, 0.8, 1])
def test_a_grown_chain_that_never_stops_is_the_fixed_chain(acceptance):
    tokens, rows, passes = grown_round(Strategy("sd", 5), acceptance)
    assert tokens == pytest.approx(sum(acceptance**depth for depth in range(6)), rel=0.03)
    assert (rows, passes) == (6, ((1, 1),) * 5)


def test_with_no_draft_the_plan_is_lookup_against_ar_and_names_a_draft(cli):
    words = "plan", "model=llama3-8b", "model.draft=none", "hardware=1xh100", "copied=0.5"
    plan, text = cli(*words, "json=true").json, " ".join(cli(*words).out.split())
    (option,) = plan["options"]
    assert (plan["draft"], option["mode"], list(option["proposals"])) == (None, "ar", ["lookup"])
    assert option["proposals"]["lookup"]["speed"] == pytest.approx(2 * option["speed"], rel=0.001)
    assert "AR Lookup" in text and "assumed to copy 50%" in text
    assert "add model.draft=meta-llama/Llama-3.2-1B-Instruct" in text
    assert cli("plan", "model=llama3-8b", "hardware=1xh100", "json=true").json["suggested_draft"] is None


@pytest.mark.parametrize(
    ("like", "changes", "expected"),
    [
        (0, {"num_hidden_layers": 20}, "Qwen/Qwen2.5-0.5B-Instruct"),
        (0, {"vocab_size": 151936}, "Qwen/Qwen2.5-0.5B-Instruct"),
        (0, {"vocab_size": 32000}, None),
        (0, {"model_type": "llama", "architectures": ["LlamaForCausalLM"]}, None),
        (1, {}, None),
    ],
)
def test_a_draft_is_named_only_for_a_larger_target_of_its_family_and_vocabulary(like, changes, expected):
    config = json.loads(preset_sources("qwen2.5-72b")[like].config_json) | changes
    assert suggested_draft(ModelSettings(target="ours", dimensions={"ours": config})) == expected
