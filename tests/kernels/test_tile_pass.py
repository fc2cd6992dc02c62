"""The tile pass, on a stand-in back end whose clock the test controls, and once on the real one."""

import itertools
import time

import optuna
import pytest

from ssd_kernels.numerics import Numerics
from ssd_kernels.profiling import shape_bench
from ssd_kernels.reference import ReferenceBackend
from ssd_runtime.errors import InputError
from ssd_runtime.models.config import ModelConfig, Rope
from ssd_runtime.models.tiling import Tiling
from ssd_tune.cache import PassCache
from ssd_tune.tiles import study, tune_tiles
from ssd_tune.tiles.space import load_space
from support.cpu_backends import cpu_backend

SHAPES = ModelConfig("llama", 2, 8, 8, 1, 1, 8, 8, 64, 1e-5, Rope(1e4), "fp32").shapes()
ALL = [*SHAPES.linear_calls, SHAPES.attention]
WRONG, INVALID = 3, 4


class Simulated(ReferenceBackend):
    """`cost(rows, tile)` is a linear op's time. Two values of `block` are the fastest, but are broken."""

    def __init__(self, cost, deterministic=True):
        super().__init__(Numerics("cpu", deterministic=deterministic))
        self.cost, self.clock, self.timed, self.timing = cost, 0.0, [], False

    def tile_choices(self, shape):
        return {"block": (1, 2, WRONG, INVALID), "split": (1, 2)} if shape.op == "linear" else {}

    def default_tile(self, shape, rows):
        return {"block": 1, "split": 1} if shape.op == "linear" else {}

    def order_parameters(self, shape):
        return ("split",) if shape.op == "linear" else ()

    def tile_problem(self, shape, rows, tile):
        return "too large" if tile.get("block") == INVALID else None

    def linear(self, x, weight, out, tile):
        if self.timing:
            self.timed.append(tile["block"])
            self.clock += 1e-9 if tile["block"] in (WRONG, INVALID) else 1e-3 * self.cost(len(x), tile)
            return
        super().linear(x, weight, out, tile)
        out += tile["block"] == WRONG

    def attention(self, *operands):
        self.clock += 1e-3
        if not self.timing:
            super().attention(*operands)


@pytest.fixture
def tune(tmp_path, monkeypatch):
    (tmp_path / "search_spaces/tiles").mkdir(parents=True)
    (tmp_path / "search_spaces/tiles/cpu.yaml").write_text("linear: {block: [1, 2, 3, 4, 5], split: [1, 2]}")
    monkeypatch.setattr(shape_bench, "uncached_bytes", lambda _: 1)

    def simulated_time(backend, step):
        start, backend.timing = backend.clock, True
        step()
        backend.timing = False
        return backend.clock - start

    def run(backend, rows=(1, 4), seconds=1e4, hardware="box", **more):
        monkeypatch.setattr(time, "monotonic", lambda: backend.clock)
        return tune_tiles(backend, SHAPES, rows, seconds, hardware=hardware, config_dir=tmp_path, **more)

    monkeypatch.setattr(shape_bench, "time_step", simulated_time)
    # Random draws soon cover so small a space, and cost less than TPE's.
    monkeypatch.setattr(optuna.samplers, "TPESampler", optuna.samplers.RandomSampler)
    return run


def test_the_fastest_right_tile_wins_and_broken_ones_are_never_timed(tune, caplog):
    backend = Simulated(
        lambda rows, tile: tile["split"] * (0.5 if (rows, tile["block"]) == (4, 2) else tile["block"])
    )
    result = tune(backend)
    assert result.table[SHAPES.head.key] == {1: {"block": 1, "split": 1}, 4: {"block": 2, "split": 1}}
    assert result.runners_up[SHAPES.head.key] == {1: {"block": 2, "split": 1}, 4: {"block": 1, "split": 1}}
    gains = {
        gain.rows: gain.default_seconds / gain.tuned_seconds
        for gain in result.gains
        if gain.shape == SHAPES.head.key
    }
    assert gains == pytest.approx({1: 1, 4: 2})
    assert set(backend.timed) == {1, 2}
    assert "Dropped the tile" in caplog.text


def test_a_tile_that_is_only_sometimes_faster_does_not_replace_the_default(tune):
    luck = itertools.cycle([0.8, 0.9, 1.3])
    result = tune(
        Simulated(lambda _, tile: tile["split"] ** 4 * (1 if tile["block"] == 1 else next(luck))), rows=[1]
    )
    assert result.table[SHAPES.head.key] == {1: {"block": 1, "split": 1}}


@pytest.mark.parametrize(
    ("deterministic", "at_four_rows", "splits"),
    [(True, 1.2, [2, 2]), (True, 3.0, [1, 1]), (False, 3.0, [2, 1])],
)
def test_one_order_of_sums_serves_every_row_count_when_deterministic(
    tune, deterministic, at_four_rows, splits
):
    def cost(rows, tile):
        return tile["block"] * (1 if tile["split"] == 1 else 0.5 if rows == 1 else at_four_rows)

    backend = Simulated(cost, deterministic)
    result = tune(backend)
    assert [tile["split"] for tile in result.table[SHAPES.head.key].values()] == splits
    orders = [Tiling(backend, SHAPES, table).sum_order for table in (result.table, result.runners_up)]
    assert orders[0] == orders[1]


def test_results_are_reused_for_the_same_hardware_and_extended_to_new_row_counts(tune):
    def fresh():
        return Simulated(lambda _, tile: 1 / tile["block"] / tile["split"])

    cache, idle = PassCache(), fresh()
    first, second = tune(fresh(), [1], cache=cache), tune(idle, [1], cache=cache)
    assert second.table == first.table and idle.clock == 0
    wider = tune(fresh(), [1, 8], cache=cache)
    assert {(gain.rows, gain.cached) for gain in wider.gains} == {(1, True), (8, False)}
    assert wider.table[SHAPES.head.key][8] == {"block": 2, "split": 2}
    for change in ({"hardware": "other"}, {"seconds": 1e5}):
        assert not any(gain.cached for gain in tune(fresh(), [1], cache=cache, **change).gains)


@pytest.mark.parametrize("seconds", [0, 0.05, 0.5])
def test_the_pass_keeps_to_its_budget(tune, seconds):
    backend = Simulated(lambda *_: 1)
    result = tune(backend, seconds=seconds)
    assert backend.clock <= 1.1 * seconds
    assert bool(result.gains) == (seconds == 0.5)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("linaer: {}", "line 1: there is no op 'linaer'.*linear"),
        ("linear:\n  row: [1]", "line 2: linear has no tile parameter 'row'.*rows"),
        ("linear:\n  rows: 4", "line 2: rows must be a list of integers"),
        ("linear: [1]", "line 1: linear must hold lines"),
    ],
)
def test_a_mistake_in_the_space_is_named(tune, tmp_path, text, message):
    (tmp_path / "search_spaces/tiles/cpu.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        load_space("cpu", tmp_path).choices(cpu_backend(), SHAPES.head)


def test_the_real_back_end_gets_tiles_that_the_runtime_accepts(monkeypatch):
    monkeypatch.setattr(shape_bench, "uncached_bytes", lambda _: 1)
    monkeypatch.setattr(study, "_MOST_TRIALS", 13)
    backend = cpu_backend(threads=1)
    result = tune_tiles(backend, SHAPES, [5], 1e4, hardware="box")
    assert all(gain.trials > 1 and gain.tuned_seconds <= gain.default_seconds for gain in result.gains)
    tiling = Tiling(backend, SHAPES, result.table)
    assert all(tiling.tile(shape, 5) == result.table[shape.key][5] for shape in ALL)
    assert not tune_tiles(ReferenceBackend(Numerics("reference")), SHAPES, [5], 1e4, hardware="box").table
