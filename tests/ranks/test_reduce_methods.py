"""Which method adds the ranks' sums, and what the plans count for it."""

from dataclasses import replace

import pytest
import torch

from ssd_kernels.numerics import Numerics
from ssd_kernels.peers import PeerBuffers
from ssd_kernels.registry import open_backend
from ssd_runtime import Engine, InputError
from ssd_runtime.frozen import freeze, write_frozen
from ssd_runtime.hardware.defaults import default_spec
from ssd_runtime.models.reduce_methods import Method, ReduceShape, peer_rows
from ssd_runtime.models.tiling import Tiling
from ssd_runtime.placement import Placement
from ssd_runtime.policy import Policy
from ssd_runtime.ranks.collectives import Collectives
from ssd_runtime.spec import Capacity, ModelSource, Tiles
from ssd_runtime.steps.sizes import step_bytes, target_sizes
from ssd_tune.plan.calibration import Link
from ssd_tune.plan.roofline import RankLink
from support.checkpoints import dense_config
from support.decoding import AR, exactly

GATHER, SLICES, ONE_SHOT, ALL_REDUCE = Method
LLAMA_70B = ReduceShape(8192, 4, 2, has_peer_memory=True)
NO_PEERS = replace(LLAMA_70B, has_peer_memory=False)
CONFIG = dense_config(2, 8192, 4096, 8, 8, 128, 8, 64, "bf16")


def table(method, *counts):
    return {LLAMA_70B.key: {rows: {"method": int(method)} for rows in counts}}


@pytest.mark.parametrize(
    ("shape", "defaults"),
    [
        (LLAMA_70B, {1: ONE_SHOT, 85: ONE_SHOT, 86: SLICES, 1024: SLICES}),
        (NO_PEERS, {1: GATHER, 24: GATHER, 32: SLICES}),
        (replace(LLAMA_70B, deterministic=False), {1: ONE_SHOT, 1024: ALL_REDUCE}),
        (ReduceShape(8192, 2, 4), {1: GATHER, 1024: GATHER}),  # slices would move as much
    ],
)
def test_the_default_follows_the_bytes(shape, defaults):
    assert {rows: shape.choose({}, rows) for rows in defaults} == defaults


def test_a_table_chooses_but_one_shot_gives_way_where_it_cannot_run():
    assert LLAMA_70B.choose(table(GATHER, 8), 7) == GATHER
    assert LLAMA_70B.choose(table(ONE_SHOT, 128), 128) == ONE_SHOT
    assert LLAMA_70B.choose(table(ONE_SHOT, 1024), 1024) == SLICES
    assert NO_PEERS.choose(table(ONE_SHOT, 8), 8) == GATHER


@pytest.mark.parametrize("tile", [{"method": 3}, {"method": 9}, {}, {"method": 0, "warps": 4}])
def test_a_method_that_does_not_exist_or_would_change_the_bits_is_refused(tile):
    with pytest.raises(InputError, match=r"reduce/8192x4 at 8 rows cannot run.*\[0, 1, 2\]"):
        LLAMA_70B.choose({LLAMA_70B.key: {8: tile}}, 8)


def test_only_passes_whose_method_changes_are_captured_again():
    before = Tiling(open_backend(Numerics("reference")), CONFIG.shapes(4), {}, LLAMA_70B)
    after = before.with_table(table(SLICES, 8, 1024))
    assert [before.pass_key(rows) == after.pass_key(rows) for rows in (1, 8, 1024)] == [True, False, True]


def test_a_frozen_file_keeps_its_methods(tiny_target, tmp_path, monkeypatch):
    settings = {"placement": Placement(ranks=2), "numerics": Numerics("cpu")}
    spec = default_spec(ModelSource(tiny_target), None, Policy.always(AR), **settings)
    tiles = Tiles({"reduce/64x2": {1: {"method": 1}, 2: {"method": 2}}})
    write_frozen(freeze(replace(spec, tiles=tiles)), tmp_path / "tuned.json")
    with Engine.from_config(tmp_path / "tuned.json") as engine:
        sent, real = [], Collectives.all_to_all
        monkeypatch.setattr(Collectives, "all_to_all", lambda *all: sent.append(real(*all)))
        engine.generate("a", exactly(2))  # a prefill of two rows, which gathers, and a step of one
    assert len(sent) == 5


def test_the_memory_plan_counts_peer_memory():
    capacity, policy = Capacity(1, prefill_chunk=1), Policy.always(AR)
    sizes = target_sizes(policy, capacity)
    more = step_bytes(CONFIG, 4, capacity, sizes) - step_bytes(CONFIG, 1, capacity, sizes)
    assert more >= PeerBuffers.nbytes(peer_rows(8192, 4), 8192)


def test_the_roofline_counts_what_each_method_moves():
    row = 3 * 8192 * torch.float32.itemsize
    fast, plain = (RankLink(shape, Link(1e-5, 1e9), Link(5e-6, 1e9)) for shape in (LLAMA_70B, NO_PEERS))
    assert fast.reduce_seconds(1) == pytest.approx(5e-6 + row / 1e9)
    assert plain.reduce_seconds(1) == pytest.approx(1e-5 + row / 1e9)
    assert plain.reduce_seconds(1024) == pytest.approx(2e-5 + 256 * 1.5 * row / 1e9)
