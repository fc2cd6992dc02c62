"""What the file says is what runs, judged from the engine's behaviour and not from its own account."""

from dataclasses import replace
from itertools import pairwise

import psutil
import pytest

from ssd_kernels.registry import open_backend
from ssd_runtime import Engine, InputError, SamplingParams
from ssd_runtime.checkpoint.locate import read_config
from ssd_runtime.frozen import freeze, write_frozen
from ssd_runtime.hardware.defaults import default_spec
from ssd_runtime.hardware.host import probe_cpu
from ssd_runtime.placement import Placement
from ssd_runtime.policy import Policy, PolicyEntry, Strategy
from ssd_runtime.spec import ModelSource, Tiles, TunedRange

PARAMS = SamplingParams(max_tokens=80, temperature=0, ignore_eos=True)
PROMPTS = ["Why is the sky blue?", "Count to ten."]
K = 2
# Guesses only for a round that is accepted whole, so the fan-out shows in which rounds hit.
POLICY = Policy((PolicyEntry(1, Strategy("ssd", K, (0,) * K + (6,))), PolicyEntry(2, Strategy("sd", 4))))


def frozen_file(folder, target, draft, policy, placement, tiles=None):
    spec = default_spec(
        ModelSource(target),
        ModelSource(draft),
        policy,
        placement=placement,
        max_batch=2,
        max_context=128,
        page_size=8,
    )
    config = freeze(replace(spec, tiles=tiles or Tiles()), tuned_range=TunedRange(1, 2, 0.5))
    write_frozen(config, folder / "tuned.json")
    return folder / "tuned.json", config


@pytest.fixture(scope="module")
def loaded(tmp_path_factory, tiny_target, tiny_draft):
    placement = Placement("cpu", 1, 1, "cpu", 1)
    path, config = frozen_file(tmp_path_factory.mktemp("run"), tiny_target, tiny_draft, POLICY, placement)
    with Engine.from_config(path) as engine:
        yield engine, path, config


def test_the_draft_runs_on_its_own_core(loaded):
    engine, cpu = loaded[0], probe_cpu()
    if not cpu.can_pin or cpu.quota or cpu.usable_cores < 2:
        pytest.skip("needs two cores that can be pinned")
    threads = psutil.Process(engine.draft_pid).threads()
    assert [cpu.cores[1]] in [psutil.Process(thread.id).cpu_affinity() for thread in threads]
    assert [cpu.cores[0]] in [
        psutil.Process(thread.id).cpu_affinity() for thread in psutil.Process().threads()
    ]


def test_draft_length_and_fan_out(loaded):
    (output,) = loaded[0].generate(PROMPTS[:1], PARAMS)
    rounds = output.stats.history[:-K]
    assert {each.drafted for each in rounds} == {K}
    outcomes = {(before.accepted == K, after.hit) for before, after in pairwise(rounds)}
    assert {(True, True), (False, False)} <= outcomes
    assert (False, True) not in outcomes


def test_the_policys_second_entry(loaded):
    outputs = loaded[0].generate(PROMPTS, PARAMS)
    shorter = min(outputs, key=lambda output: output.stats.history[-1].time)
    assert {(each.drafted, each.hit) for each in shorter.stats.history[3:-4]} == {(4, None)}


def test_capacity_digest_and_tuned_range(loaded):
    engine, _, config = loaded
    assert (engine.status().pages, engine.digest) == (2 * 128 // 8, config.digest)
    assert engine.options.tuned_range == TunedRange(1, 2, 0.5)
    with pytest.raises(InputError, match="128"):
        engine.generate([[1] * 200], PARAMS)


def test_a_fast_path_that_was_timed_and_is_missing_is_named(loaded, tmp_path, caplog):
    engine, path, _ = loaded
    write_frozen(freeze(engine.spec, fast_paths=["dependent_launch"]), tmp_path / "timed.json")
    for file, warned in ((path, False), (tmp_path / "timed.json", True)):
        with Engine.from_config(file, mode="ar") as plain:
            assert plain.fast_paths == ()
        assert ("timed with dependent_launch" in caplog.text) == warned


def test_mode_ar_starts_no_draft_and_gives_the_same_tokens(loaded):
    engine, path, _ = loaded
    with Engine.from_config(path, mode="ar") as plain:
        (output,) = plain.generate(PROMPTS[:1], PARAMS)
        assert (plain.draft_pid, plain.status().draft, output.stats.drafted) == (None, "none", 0)
    assert output.token_ids == engine.generate(PROMPTS[:1], PARAMS)[0].token_ids


def test_tiles_reach_the_kernels_of_each_model_and_row_count(
    loaded, tmp_path, tiny_target, tiny_draft, monkeypatch
):
    shape = read_config(ModelSource(tiny_target)).shapes().head
    backend = open_backend(loaded[0].spec.numerics)
    default, kind, seen = backend.default_tile(shape, 1), type(backend), {}
    backend.close()
    linear = kind.linear

    def spy(self, x, weight, out, tile):
        if weight.shape == shape:
            seen.setdefault(id(weight), {})[len(x)] = tile["prefetch"]
        linear(self, x, weight, out, tile)

    def table(prefetch_by_rows):
        return {shape.key: {rows: {**default, "prefetch": value} for rows, value in prefetch_by_rows.items()}}

    monkeypatch.setattr(kind, "linear", spy)
    tiles = Tiles(table({4: 256, 12: 8192}), table({1: 4096, 512: 128}))
    policy, placement = Policy.always(Strategy("sd", 3)), Placement("cpu", 1, 1, "shared")
    with Engine.from_config(frozen_file(tmp_path, tiny_target, tiny_draft, policy, placement, tiles)[0]):
        target, draft = sorted(seen.values(), key=lambda by_rows: 4096 in by_rows.values())
    assert (target[4], target[8], draft[1]) == (256, 8192, 4096) and 128 not in draft.values()
