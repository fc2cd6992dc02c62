"""The choice of a reduction, on two real ranks over gloo. The clock moves only with their collectives."""

from itertools import cycle
from types import SimpleNamespace

import pytest

from ssd_kernels.numerics import Numerics
from ssd_runtime import Engine
from ssd_runtime.models.reduce_methods import Method
from ssd_runtime.placement import Placement
from ssd_runtime.ranks.collectives import Collectives
from ssd_runtime.spec import Options
from ssd_tune.search.passes.tiles import tuning
from ssd_tune.search.runner import TileJob
from ssd_tune.search.worker.jobs import Jobs
from ssd_tune.tiles import TileResult, reduction, study
from support.decoding import exactly, ids

KEY, GATHER, SLICES = "reduce/64x2", {"method": Method.GATHER}, {"method": Method.SLICES}


@pytest.fixture(scope="module")
def engine(tiny_target, tiny_draft):
    placement = Placement(ranks=2, draft="shared")
    settings = {"mode": "sd", "numerics": Numerics("cpu"), "max_batch": 1, "prefill_chunk": 16}
    with Engine.from_models(tiny_target, tiny_draft, placement=placement, **settings) as engine:
        yield engine


@pytest.fixture
def link(monkeypatch):
    """A gather costs a second for each row that a rank sends, and an all-to-all the next of `exchanges`."""
    link = SimpleNamespace(clock=0.0, exchanges=cycle([2]))

    def charged(name, cost):
        collective = getattr(Collectives, name)

        def call(group, received, sent):
            link.clock += cost(sent)
            collective(group, received, sent)

        monkeypatch.setattr(Collectives, name, call)

    charged("all_gather", lambda sent: len(sent) * (sent.shape[-1] == 64))
    charged("all_to_all", lambda sent: next(link.exchanges))
    for module in (reduction, study):
        clocks = SimpleNamespace(monotonic=lambda: link.clock, perf_counter=lambda: link.clock)
        monkeypatch.setattr(module, "time", clocks)
    return link


def test_the_tile_job_gives_each_row_count_its_fastest_method(engine, link, monkeypatch):
    monkeypatch.setattr(tuning, "tune_tiles", lambda *_, **__: TileResult())
    jobs, spec, text = Jobs(), engine.spec, ids(engine.generate("Nine rows", exactly(9)))
    jobs.engine, job = engine, TileJob(1e6, [9, 1, 40], [], {"target": ""}, None)
    tuned = jobs.tiles(spec, engine.binding, Options(), job, None)
    assert engine.spec == spec
    assert tuned.named("tuned").target == {KEY: {1: GATHER, 9: SLICES, 40: GATHER}}  # 40 is over a chunk
    speedups = {gain.rows: gain.speedup and gain.speedup.value for gain in tuned.gains}
    assert speedups == {9: pytest.approx(10 / 7), 1: None}  # a prompt of 9 is padded to 10
    engine.reconfigure(tiles=tuned.named("tuned"))
    assert ids(engine.generate("Nine rows", exactly(9))) == text
    engine.reconfigure(tiles=spec.tiles)


@pytest.mark.parametrize("exchanges", [[3.95], [2, 2, 6]], ids=["barely faster", "only sometimes faster"])
def test_the_default_stays_unless_another_method_clearly_wins(engine, link, exchanges):
    link.exchanges = cycle([each for each in exchanges for _ in range(5)])  # a pass has five; 4 is a tie
    result = reduction.tune_reduction(engine, [8], 1e6)
    assert result.table == {} and [gain.speedup for gain in result.gains] == [None]


def test_short_time_goes_to_the_first_row_count(engine, link):
    result = reduction.tune_reduction(engine, [8, 16], 1500)
    assert [gain.rows for gain in result.gains] == [8] and link.clock < 1600
