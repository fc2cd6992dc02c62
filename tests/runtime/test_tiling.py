"""Which tile a row count gets from a table."""

import pytest

pytest.importorskip("triton")

from ssd_kernels.numerics import Numerics
from ssd_kernels.triton.backend import TritonBackend
from ssd_kernels.triton.launcher import DryLauncher
from ssd_kernels.triton.resources import KernelResources
from ssd_runtime.models.tiling import Tiling
from support.checkpoints import dense_config

SHAPES = dense_config(2, 1024, 4096, 8, 8, 128, 1000, 64, "bf16").shapes()
SHAPE, ORDER = SHAPES.layer["down"], {"block_k": 32, "splits": 2}


@pytest.fixture
def backend():
    return TritonBackend(Numerics("triton", "bf16", "bf16"), DryLauncher())


def tuned(backend, *counts):
    return {rows: {**backend.default_tile(SHAPE, rows), **ORDER, "stages": 2} for rows in counts}


def test_only_near_row_counts_share_a_tile_and_all_share_its_order(backend):
    listed = tuned(backend, 1, 4, 8, 20, 1024)
    tiling = Tiling(backend, SHAPES, {SHAPE.key: listed})
    takes = {1: 1, 3: 4, 4: 4, 5: 8, 8: 8, 17: 20, 900: 1024, 1024: 1024}
    assert all(tiling.tile(SHAPE, rows) == listed[count] for rows, count in takes.items())
    for rows in (2, 9, 16, 21, 512, 2048):  # 16 is near 20, but the back end treats them differently
        assert tiling.tile(SHAPE, rows) == {**backend.default_tile(SHAPE, rows), **ORDER}


def test_a_stored_tile_that_a_newer_kernel_spills_still_runs(backend, monkeypatch, caplog):
    spill = KernelResources("linear", 80, 0, 8, "", "").problem
    monkeypatch.setattr(backend, "tile_problem", lambda *_: spill)
    listed = tuned(backend, 1)
    assert Tiling(backend, SHAPES, {SHAPE.key: listed}).tile(SHAPE, 1) == listed[1]
    assert "may be slow: linear spills 8 bytes" in caplog.text


def test_a_default_that_cannot_run_in_the_tables_order_gives_way_to_a_listed_tile(backend, monkeypatch):
    monkeypatch.setattr(
        backend, "tile_problem", lambda _, rows, tile: "too large" if tile["stages"] > 2 else None
    )
    listed = tuned(backend, 1, 128)
    tiling = Tiling(backend, SHAPES, {SHAPE.key: listed})
    assert tiling.tile(SHAPE, 9) == tiling.tile(SHAPE, 1024) == listed[128]
