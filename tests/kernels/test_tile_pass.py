"""The tile pass, on a stand-in back end whose clock the test controls, and once on the real one."""

import itertools
import random
import statistics

import optuna
import pytest

from ssd_kernels.numerics import Numerics
from ssd_kernels.profiling import Roofline, limits, open_bench, shape_bench
from ssd_kernels.reference import ReferenceBackend
from ssd_runtime.errors import InputError
from ssd_runtime.models.tiling import Tiling
from ssd_tune.cache import PassCache
from ssd_tune.measure import Interval
from ssd_tune.tiles import study, tune_tiles, tuning
from ssd_tune.tiles.space import load_space
from support.checkpoints import dense_config
from support.clocks import tile_clock
from support.cpu_backends import cpu_backend

SHAPES = dense_config(2, 8, 8, 1, 1, 8, 8, 64, "fp32").shapes()
ALL = [*SHAPES.linear_calls, SHAPES.attention]
WRONG, INVALID = 3, 4


class Simulated(ReferenceBackend):
    """`cost(rows, tile)` is a linear op's time. Two values of `block` are the fastest, but are broken."""

    def __init__(self, cost, deterministic=True, roofline=lambda rows: 0):
        super().__init__(Numerics("cpu", deterministic=deterministic))
        self.cost, self.clock, self.timed, self.timing = cost, 0.0, [], False
        self.roofline = roofline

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
        with tile_clock(lambda: backend.clock):
            return tune_tiles(backend, SHAPES, rows, seconds, hardware=hardware, config_dir=tmp_path, **more)

    monkeypatch.setattr(shape_bench, "time_step", simulated_time)
    monkeypatch.setattr(Roofline, "seconds", lambda _, bench, rows: 1e-3 * bench.backend.roofline(rows))
    # Random draws soon cover so small a space, and cost less than TPE's.
    monkeypatch.setattr(optuna.samplers, "TPESampler", optuna.samplers.RandomSampler)
    return run


def test_the_fastest_right_tile_wins_and_broken_ones_are_never_timed(tune, caplog):
    backend = Simulated(
        lambda rows, tile: tile["split"] * (0.5 if (rows, tile["block"]) == (4, 2) else tile["block"])
    )
    result = tune(backend)
    assert result.table[SHAPES.head.key] == {1: {"block": 1, "split": 1}, 4: {"block": 2, "split": 1}}
    assert result.runners_up[SHAPES.head.key] == {1: {"block": 1, "split": 1}, 4: {"block": 1, "split": 1}}
    gains = {
        gain.rows: gain.default_seconds / gain.tuned_seconds
        for gain in result.gains
        if gain.shape == SHAPES.head.key
    }
    assert gains == pytest.approx({1: 1, 4: 2})
    assert set(backend.timed) == {1, 2}
    assert "Dropped the tile" in caplog.text


@pytest.mark.parametrize(
    ("changing", "deterministic", "wins"),
    [("block", True, False), ("split", True, True), ("block", False, True)],
)
def test_only_the_order_of_a_deterministic_tile_may_change_a_bit(tune, changing, deterministic, wins):
    class Rounding(Simulated):
        def linear(self, x, weight, out, tile):
            super().linear(x, weight, out, tile)
            out *= 1 + 1e-6 * (tile[changing] == 2)

    table = tune(Rounding(lambda rows, tile: 1 / tile[changing], deterministic)).table
    assert any(tile.get(changing) == 2 for tiles in table.values() for tile in tiles.values()) == wins


def test_a_tile_that_is_only_sometimes_faster_does_not_replace_the_default(tune):
    luck = itertools.cycle([0.8, 0.9, 1.3])
    result = tune(
        Simulated(lambda _, tile: tile["split"] ** 4 * (1 if tile["block"] == 1 else next(luck))), rows=[1]
    )
    assert result.table == result.runners_up == {}


def test_noise_alone_yields_no_table(tune):
    noise = random.Random(0)
    backend = Simulated(lambda *_: noise.lognormvariate(0, 0.2))
    assert not any(tune(backend, [1, 2, 3, 4], seed=seed).table for seed in range(3))


def test_a_gain_of_five_percent_is_found_under_noise(tune):
    noise = random.Random(0)
    backend = Simulated(lambda _, tile: (0.95 if tile["block"] == 2 else 1) * noise.lognormvariate(0, 0.03))
    table = tune(backend, [1]).table
    assert {shape.key: 2 for shape in SHAPES.linear_calls} == {key: table[key][1]["block"] for key in table}


def test_a_gain_s_interval_holds_the_truth_under_noise_and_bursts(tune):
    noise = random.Random(0)

    def cost(_, tile):
        return noise.lognormvariate(0, 0.05) * noise.choices([1, 8], [19, 1])[0] / tile["block"] ** 0.5

    backend = Simulated(cost, deterministic=False)
    found = [gain.speedup for seed in range(3) for gain in tune(backend, range(1, 9), seed=seed).gains]
    bounds = [(each.low, each.high) for each in found if each]
    assert len(bounds) > 60 and statistics.median(high / low for low, high in bounds) < 1.08
    assert sum(low <= 2**0.5 <= high for low, high in bounds) >= 0.9 * len(bounds)


@pytest.mark.parametrize(("count", "bounds"), [(5, (None, None)), (6, (1, 6)), (10, (2, 9)), (40, (14, 27))])
def test_the_median_s_bounds_are_the_sign_test_s(count, bounds):
    assert study._median_interval(range(count, 0, -1)) == Interval((count + 1) / 2, *bounds)


def test_tiles_that_save_under_a_hundredth_of_a_pass_are_dropped(tune):
    for scale, kept in [(1, True), (0.001, False)]:  # attention takes 1
        result = tune(Simulated(lambda _, tile, scale=scale: scale / tile["block"]))
        assert bool(result.table) == kept
        assert any(gain.tuned_seconds < gain.default_seconds for gain in result.gains) == kept
        assert any(gain.speedup for gain in result.gains) == kept


def test_a_row_count_at_its_roofline_gets_no_study_and_its_time_goes_back(tune):
    def cost(_, tile):
        return 1 / tile["block"]

    bound = Simulated(cost, roofline=lambda rows: 0.95)
    result = tune(bound, seconds=20)
    assert not result.table and set(bound.timed) == {1} and bound.clock < 0.1
    assert len(result.gains) == 2 * len(set(ALL))
    result = tune(Simulated(cost, roofline=lambda rows: 0.95 if rows == 1 else 0.9))
    assert {rows: tile["block"] for rows, tile in result.table[SHAPES.head.key].items()} == {1: 1, 4: 2}


def test_the_roofline_is_the_slower_of_reading_and_multiplying_at_the_best_rates_seen(monkeypatch):
    backend, taken = cpu_backend(threads=1), [1.0]
    monkeypatch.setattr(limits, "uncached_bytes", lambda _: 8 << 20)
    monkeypatch.setattr(limits, "time_step", lambda _, step: (step(), taken[0])[1])
    bench, roofline = open_bench(backend, SHAPES.head, cold_bytes=1), Roofline(backend)
    for taken[0], best in [(4.0, 4), (1.0, 1), (9.0, 1)]:  # a probe reads 1 MiB, or does 2**28 operations
        assert roofline.seconds(bench, 1) == pytest.approx(best * 4 * 64 / 2**20)
        assert roofline.seconds(bench, 4096) == pytest.approx(best * 4096 * 2 * 64 / 2**28)


def test_short_time_goes_to_the_first_row_count(tune):
    result = tune(Simulated(lambda _, tile: 1 / tile["block"]), rows=[4, 1, 2, 3], seconds=0.6)
    assert {gain.rows for gain in result.gains if gain.trials} == {4}


def test_shapes_are_studied_in_order_of_what_a_pass_could_gain(tune, monkeypatch):
    reached = {
        SHAPES.layer["gate_up"]: 0.1,
        SHAPES.head: 0.7,
        SHAPES.layer["qkv"]: 0.5,
    }  # a pass has 2, 5 and 2 such calls
    monkeypatch.setattr(Roofline, "seconds", lambda _, bench, rows: 1e-3 * reached.get(bench.shape, 1))
    opened = []
    tune(Simulated(lambda *_: 1), [1], progress=opened.append)
    assert opened == [shape.key for shape in reached]


@pytest.mark.parametrize("seconds", [2.5, 3.5, 7.5])
def test_no_bench_is_opened_without_the_time_to_use_it(tune, monkeypatch, seconds):
    def open_slowly(backend, shape, context):
        backend.clock += 1
        return open_bench(backend, shape)

    monkeypatch.setattr(tuning, "open_bench", open_slowly)
    backend, opened = Simulated(lambda _, tile: 1 / tile["block"]), []
    result = tune(backend, [1], seconds, progress=opened.append)
    assert set(opened) == {gain.shape for gain in result.gains} and backend.clock <= seconds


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
    tiling = Tiling(backend, SHAPES, result.table)
    assert [tiling.tile(SHAPES.head, rows)["split"] for rows in (1, 4)] == splits
    orders = [Tiling(backend, SHAPES, table).sum_order for table in (result.table, result.runners_up)]
    assert orders[0] == orders[1]
    at_four = next(gain for gain in result.gains if (gain.shape, gain.rows) == (SHAPES.head.key, 4))
    assert at_four.default_seconds == pytest.approx(1e-3)
    assert at_four.tuned_seconds == pytest.approx(1e-3 * cost(4, {"block": 1, "split": splits[1]}))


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


@pytest.mark.parametrize("name", ["cpu/tiles.py", "cpu/c/linear.c", "cpu/c/linear_block.h"])
def test_results_are_not_reused_once_a_kernel_has_changed(tune, tmp_path, monkeypatch, name):
    def is_cached():
        return any(gain.cached for gain in tune(Simulated(lambda *_: 1), [1], cache=PassCache()).gains)

    monkeypatch.setattr(tuning, "_KERNELS", tmp_path / "kernels")
    (source := tmp_path / "kernels" / name).parent.mkdir(parents=True)
    source.write_text("before")
    assert [is_cached(), is_cached()] == [False, True]
    source.write_text("after")
    assert not is_cached()


@pytest.mark.parametrize("seconds", [0, 0.05, 1])
def test_the_pass_keeps_to_its_budget(tune, seconds):
    backend = Simulated(lambda *_: 1)
    result = tune(backend, seconds=seconds)
    assert backend.clock <= 1.1 * seconds
    assert bool(result.gains) == (seconds == 1)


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
    monkeypatch.setattr(Roofline, "seconds", lambda *_: 0)
    monkeypatch.setattr(study, "_LEAST_GAIN", -1e9)  # so that a finalist wins, whatever the clock says
    monkeypatch.setattr(study, "_LUCK", 1)
    monkeypatch.setattr(tuning, "_LEAST_SAVING", -1e9)
    backend = cpu_backend(threads=1)
    result = tune_tiles(backend, SHAPES, [5], 1e4, hardware="box")
    assert all(gain.trials > 1 for gain in result.gains)
    tiling = Tiling(backend, SHAPES, result.table)
    assert all(tiling.tile(shape, 5) == result.table[shape.key][5] for shape in ALL)
    assert not tune_tiles(ReferenceBackend(Numerics("reference")), SHAPES, [5], 1e4, hardware="box").table
