import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from ssd_runtime.errors import InputError, OutOfMemory
from ssd_runtime.frozen import freeze, open_config, read_frozen, write_frozen
from ssd_runtime.hardware.defaults import default_spec
from ssd_runtime.hardware.machine import GIB
from ssd_runtime.placement import Placement
from ssd_runtime.policy import Policy, PolicyEntry, Strategy
from ssd_runtime.spec import Capacity, Tiles, TunedRange
from support.nvml import FakeGpu, FakeNvml, h100_node, install, install_host, l40s_node, no_driver
from support.sketches import preset_sources, sketch_checkpoint

FIXTURE = Path(__file__).parents[1] / "fixtures" / "format-1.json"
SSD = Policy.always(Strategy("ssd", 5))
TILES = Tiles({"linear/bf16/8192x2560": {4: {"block": 64}}})


@pytest.fixture(autouse=True)
def node(monkeypatch):
    install_host(monkeypatch)
    return install(monkeypatch, h100_node())


@pytest.fixture
def models(tmp_path):
    target, draft = preset_sources("llama3-70b")
    return sketch_checkpoint(tmp_path / "target", target), sketch_checkpoint(tmp_path / "draft", draft)


@pytest.fixture
def spec(models):
    return replace(default_spec(*models, SSD, placement=Placement("gpu", 4, draft="gpu")), tiles=TILES)


@pytest.fixture
def file(tmp_path, spec):
    write_frozen(freeze(spec, preset="llama3-70b"), tmp_path / "configs" / "h100.json")
    return tmp_path / "configs" / "h100.json"


def rewrite(file, **changes):
    write_frozen(replace(read_frozen(file), **changes), file)


def test_the_format_1_fixture_opens(models):
    """Never regenerate this fixture: users hold files like it."""
    opened = open_config(FIXTURE, target=models[0].name, draft=models[1].name, allow=["tiles"])
    assert opened.digest == "sha256:ea4b7bd6981cc5b321f174c4e5645295183b1bb0966c817311ebd1f2412b5896"
    assert opened.spec.placement == Placement("gpu", 4, 1, "gpu", 0)
    assert opened.spec.capacity == Capacity(32, 4096, 8192, 16, 128)
    assert opened.spec.draft.int8
    assert [opened.spec.policy.at(batch).mode for batch in (1, 4, 32)] == ["ssd", "ssd", "ar"]
    assert opened.spec.policy.at(1).fan_out == (4, 3, 2, 1, 1, 5)
    assert opened.spec.policy.at(4).fallback == "ngram"
    assert opened.tuned_range == TunedRange(1, 32, 0.8)
    assert opened.config.tiles.target == {"linear/bf16/8192x2560": {8: {"block_k": 128, "warps": 4}}}
    assert str(opened.config.baselines["sd"].placement) == "8 GPUs, shared"


def test_a_file_tuned_on_eight_gpus_loads_on_any_five(monkeypatch, node, file, spec, caplog):
    for fake, visible in ((node, "7,2,5,4,1"), (h100_node(5), None)):
        install(monkeypatch, fake, visible=visible)
        install_host(monkeypatch, cores=12, name="Another processor")
        opened = open_config(file)
        assert opened.spec == spec
        assert [each.name for each in (*opened.binding.ranks, opened.binding.draft)] == [
            f"cuda:{n}" for n in range(5)
        ]
    assert not caplog.text


@pytest.mark.parametrize(
    ("fake", "difference"),
    [
        (l40s_node(5), "devices: tuned on 4 x NVIDIA H100 80GB HBM3, here 4 x NVIDIA L40S"),
        (FakeNvml(FakeGpu() for _ in range(5)), "hardware: their link: tuned on nvlink, here pcie"),
    ],
)
def test_other_hardware_is_named_and_can_be_waived(monkeypatch, file, fake, difference, caplog):
    install(monkeypatch, fake)
    with pytest.raises(InputError, match=difference):
        open_config(file, allow=["models", "digest", "tiles", "random_weights"])
    assert len(open_config(file, allow=["hardware"]).binding.ranks) == 4
    assert difference in caplog.text


def test_no_waiver_makes_up_for_missing_gpus(monkeypatch, file):
    install(monkeypatch, no_driver())
    with pytest.raises(InputError, match=r"tuned on 4 x NVIDIA H100.*here no GPU"):
        open_config(file)
    with pytest.raises(InputError, match="needs 5 GPUs"):
        open_config(file, allow=["hardware"])


def test_the_tuned_kind_is_found_in_a_mixed_machine(monkeypatch, file):
    install(monkeypatch, FakeNvml([FakeGpu("NVIDIA H200", 140 * GIB), *h100_node(5).gpus]))
    assert open_config(file).binding.draft.name == "cuda:5"


@pytest.mark.parametrize(
    ("host", "difference"),
    [
        ({"cores": 3}, "tuned on 2 cores .* here 1 core"),
        ({"features": ("avx512f",)}, r"\(avx2\), here .*\(avx512f\)"),
    ],
)
def test_a_cpu_key_holds_the_cores_used_and_their_instructions(monkeypatch, tmp_path, host, difference):
    spec = default_spec(*preset_sources("smollm2"), SSD, placement=Placement("cpu", 1, 2, "cpu", 2))
    write_frozen(freeze(spec), tmp_path / "cpu.json")
    install_host(monkeypatch, cores=4)
    assert open_config(tmp_path / "cpu.json", allow=["random_weights"]).spec == spec
    install_host(monkeypatch, **host)
    with pytest.raises(InputError, match=difference):
        open_config(tmp_path / "cpu.json", allow=["random_weights"])


def test_mode_ar_needs_neither_the_draft_nor_its_gpu(monkeypatch, file, spec):
    shutil.rmtree(spec.draft.name)
    install(monkeypatch, h100_node(4))
    for path in (file, file.parent):
        opened = open_config(path, mode="ar")
        assert (opened.spec, opened.binding.draft) == (spec.without_draft(), None)


def test_other_modes_keep_the_draft_length(file):
    assert open_config(file, mode="sd").spec.policy.at(1) == Strategy("sd", 5)
    with pytest.raises(InputError, match="Did you mean 'ssd'"):
        open_config(file, mode="sssd")


def test_models_may_move_but_not_change(tmp_path, file, spec):
    moved = Path(spec.target.name).rename(tmp_path / "moved here")
    with pytest.raises(InputError, match="pass target=FOLDER"):
        open_config(file)
    assert open_config(file, target=moved).spec.target.name == str(moved)
    sketch_checkpoint(spec.draft.name, preset_sources("llama3-70b")[1], fill=1)
    with pytest.raises(InputError, match=r"draft model .* is not the one that was tuned"):
        open_config(file, target=moved, allow=["hardware"])
    assert open_config(file, target=moved, allow="models").spec.draft == spec.draft


def test_a_rounded_target_stays_rounded_and_its_self_draft_moves_with_it(tmp_path, file, spec):
    assert "quantize" not in file.read_text()
    target = replace(spec.target, quantize="int8")
    write_frozen(freeze(replace(spec, target=target, draft=target.self_draft())), file.with_name("own.json"))
    with pytest.raises(InputError, match=r"Several configs .*\(llama3-70b on .*target rounded to int8 on"):
        open_config(file.parent)
    moved = Path(target.name).rename(tmp_path / "moved")
    opened = open_config(file.with_name("own.json"), target=moved).spec
    assert opened.target == replace(target, name=str(moved))
    assert opened.draft == replace(target, name=str(moved), quantize="int4")


def test_a_relative_folder_is_found_from_anywhere(monkeypatch, tmp_path, spec):
    monkeypatch.chdir(tmp_path)
    assert freeze(replace(spec, target=replace(spec.target, name="target"))).spec == spec


def test_updates_and_an_unconfirmed_search_only_warn(file, spec, caplog):
    rewrite(file, confirmed=False, software={"driver": "535.1", "torch": "1.0", "gone": "1"})
    assert open_config(file).spec == spec
    for warning in ("is unconfirmed", "driver 535.1 is now 570.86.15", "torch 1.0 is now 2."):
        assert warning in caplog.text


def test_tiles_of_another_schema_are_never_used(file):
    rewrite(file, tile_schema=0)
    with pytest.raises(InputError, match="tiles of schema 0"):
        open_config(file)
    assert open_config(file, allow=["tiles"]).spec.tiles == Tiles()


def test_random_weights_are_refused(tmp_path):
    write_frozen(freeze(default_spec(*preset_sources("llama3-8b"), SSD)), tmp_path / "random.json")
    with pytest.raises(InputError, match=r"random weights.*must not be served"):
        open_config(tmp_path / "random.json")


def test_a_misspelt_waiver_and_a_missing_file(file):
    with pytest.raises(InputError, match="Did you mean 'hardware'"):
        open_config(file, allow=["hardwear"])
    with pytest.raises(InputError, match=r"Cannot read .*absent\.json"):
        open_config(file.with_name("absent.json"))


def test_the_pool_follows_free_memory_and_max_context(node, file, spec, caplog):
    assert open_config(file, max_context=65536).spec.capacity.kv_pages == 65536 // 16
    assert open_config(file, max_context=64).spec.capacity.kv_pages == 8 * 4
    for gpu in node.gpus:
        gpu.processes = {7: gpu.memory - 40 * GIB}
    assert 4096 // 16 <= open_config(file).spec.capacity.kv_pages < spec.capacity.kv_pages
    assert "not the tuned 2048" in caplog.text
    for gpu in node.gpus:
        gpu.processes = {7: gpu.memory - 30 * GIB}
    with pytest.raises(OutOfMemory, match="on GPU 0"):
        open_config(file)


def test_the_batch_and_the_budget_can_be_replaced(node, file, spec):
    capacity = open_config(file, max_batch=16, prefill_chunk=64).spec.capacity
    assert capacity == replace(
        spec.capacity, max_batch=16, prefill_chunk=64, kv_pages=2 * spec.capacity.kv_pages
    )
    assert open_config(file, max_batch=2).spec.capacity == replace(spec.capacity, max_batch=2)
    with pytest.raises(InputError, match="prefill_chunk"):
        open_config(file, prefill_chunk=0)


def test_a_folder_serves_a_mixed_fleet(monkeypatch, file, models, caplog):
    folder = file.parent
    install(monkeypatch, l40s_node())
    write_frozen(
        freeze(default_spec(models[0], None, Policy.always(Strategy()))), folder / "l40s" / "tuned.json"
    )
    (folder / "report.json").write_text('{"format": 1}')
    (folder / "cut.json").write_text("{")
    assert open_config(folder).path == folder / "l40s" / "tuned.json"
    assert "cut.json" in caplog.text
    assert "report.json" not in caplog.text
    install(monkeypatch, h100_node())
    shutil.copy(file, folder / "the same again.json")
    assert open_config(folder).path == file
    install(monkeypatch, no_driver())
    with pytest.raises(InputError, match=r"No config in .* no GPU.*h100\.json \(llama3-70b on 4 x"):
        open_config(folder)


def test_a_tie_is_refused_until_the_model_is_named(tmp_path, file, models):
    small = file.with_name("small.json")
    write_frozen(freeze(default_spec(models[1], None, Policy.always(Strategy()))), small)
    with pytest.raises(InputError, match=r"Several configs .*h100\.json.*small\.json.*model="):
        open_config(file.parent)
    assert open_config(file.parent, model="Llama3-70B").path == file
    assert open_config(file.parent, model="draft").path == small
    for path in (file, file.parent):
        with pytest.raises(InputError, match="'qwen'"):
            open_config(path, model="qwen")
    with pytest.raises(InputError, match="holds no tuned config"):
        open_config(tmp_path / "target")


def test_an_edited_file_in_a_folder_is_refused_not_passed_over(file):
    file.write_text(file.read_text().replace('"draft_length": 5', '"draft_length": 6'))
    with pytest.raises(InputError, match="in: policy"):
        open_config(file.parent)


def with_policy(file, spec, *strategies):
    policy = Policy(tuple(PolicyEntry(batch, each) for batch, each in enumerate(strategies, 1)))
    write_frozen(freeze(replace(spec, policy=policy), tuned_range=TunedRange(1, 4, 0.8)), file)


def labels(file, **changes):
    return [entry.strategy.label for entry in open_config(file, **changes).spec.policy.entries]


def test_a_policy_mixes_kinds_of_proposal_and_each_can_be_replaced(file, spec):
    tree, lookup = Strategy("ssd", 6, tree_nodes=31, min_confidence=0.1), Strategy("sd", 8, proposer="lookup")
    with_policy(file, spec, tree, lookup, Strategy("ar"))
    assert [each.strategy for each in open_config(file).spec.policy.entries[:2]] == [tree, lookup]
    assert labels(file, mode="ssd")[1:] == ["SSD K=8 both adaptive 12", "SSD K=3 adaptive 12"]
    assert labels(file, tree_nodes=0, min_confidence=0) == ["SSD K=6 adaptive 12", "SD K=8 lookup", "AR"]
    assert open_config(file).tuned_range.acceptance == 0.8
    assert open_config(file, tree_nodes=7).tuned_range == TunedRange(1, 4, None)


def test_lookup_needs_neither_the_draft_nor_its_gpu(monkeypatch, file, spec):
    with_policy(file, spec, Strategy("ssd", 6, tree_nodes=4), Strategy("ar"))
    shutil.rmtree(spec.draft.name)
    install(monkeypatch, h100_node(4))
    assert labels(file, proposer="lookup") == ["SD K=6 lookup", "AR"]
    assert open_config(file, proposer="lookup").spec.placement == Placement("gpu", 4)


def test_the_modes_of_a_file_with_no_draft(file, spec):
    with_policy(file, spec.without_draft(), Strategy("sd", 8, proposer="lookup"), Strategy("ar"))
    assert labels(file, mode="sd") == ["SD K=8 lookup", "SD K=3 lookup"]
    for changes in ({"mode": "ssd"}, {"proposer": "both"}):
        with pytest.raises(InputError, match="need a draft model"):
            open_config(file, **changes)
    with_policy(file, spec.without_draft(), Strategy("ar"))
    assert labels(file, proposer="lookup") == labels(file, mode="sd", proposer="lookup") == ["SD K=3 lookup"]
