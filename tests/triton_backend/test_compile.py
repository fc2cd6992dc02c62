"""Compiles what the runtime would launch for each preset, for four generations of GPU, with no GPU.

This is a quick part of `python -m benchmarks.gpu compile`.
"""

import ast
import inspect
import os
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from multiprocessing.pool import ThreadPool
from types import SimpleNamespace

import pytest

pytest.importorskip("triton")

from benchmarks.gpu import counting, h100
from benchmarks.gpu.compiling import TARGETS, binary_for, sweep
from benchmarks.gpu.launches import Recording
from benchmarks.gpu.models import MODELS
from ssd_kernels.numerics import Numerics
from ssd_kernels.profiling import QUANTISED_FORMATS
from ssd_kernels.tiles import AttentionShape, LinearShape
from ssd_kernels.triton.backend import TritonBackend
from ssd_kernels.triton.launcher import DryLauncher
from ssd_kernels.triton.programs import attention, draw, fork, linear, merge, norm, rowwise, scores
from ssd_kernels.triton.resources import resources, specialise
from ssd_runtime.checkpoint.locate import read_config
from ssd_runtime.models.reduce_methods import ReduceShape
from ssd_runtime.spec import Capacity
from ssd_tune.settings import ModelSettings, load_group
from support.dry_runs import FIXED, VARYING, Collector, dry_draft, dry_target

RANKS = {"llama3-70b": 4, "llama3-8b": 1, "qwen3-32b": 2, "qwen2.5-72b": 4}
CAPACITY = Capacity(max_batch=4, kv_pages=1 << 14)
BF16 = Numerics("triton", "bf16", "bf16")


def preset(name):
    models = load_group(ModelSettings, "model", name).for_planning()
    return read_config(models.target_source), read_config(models.draft_sources[0])


def default_launches(launcher, shape, rows):
    backend = TritonBackend(BF16, launcher)
    tile = backend.default_tile(shape, rows)
    return launcher.record(lambda: backend._call_on_dummy_operands(shape, rows, tile))


@pytest.fixture(scope="module")
def launches():
    collector = Collector()
    for name, ranks in RANKS.items():
        target, draft = preset(name)
        dry_target(target, collector, CAPACITY, ranks)
        dry_draft(draft, collector, CAPACITY)
        dry_draft(draft, collector, CAPACITY, int8=True, deterministic=True)  # as beside the target, for SD
    dry_target(target, collector, CAPACITY, ranks, policy=VARYING)
    dry_draft(draft, collector, CAPACITY, policy=VARYING)
    cublas = TritonBackend(replace(BF16, deterministic=False), collector)
    shape = target.shapes().layer["gate_up"]
    collector.capture(
        lambda: cublas._call_on_dummy_operands(shape, 8, {**cublas.default_tile(shape, 8), "cublas": 1})
    )
    return list(collector.launches.values())


def test_the_presets_launch_every_kernel(launches):
    written = {
        name
        for module in (attention, draw, fork, linear, merge, norm, rowwise, scores)
        for name in re.findall(r"@kernel\ndef (\w+)", inspect.getsource(module))
    }
    only_by_a_tile = {"merge_splits"}
    assert {launch.kernel.__name__ for launch in launches} == written - only_by_a_tile


@pytest.fixture
def compilers(monkeypatch):
    """Threads for Triton. Python 3.11's parser fails now and then if two of them are inside it."""
    parse, lock = ast.parse, threading.Lock()

    def parse_alone(*arguments, **options):
        with lock:
            return parse(*arguments, **options)

    monkeypatch.setattr(ast, "parse", parse_alone)
    with ThreadPoolExecutor(min(os.cpu_count() + 1, 8)) as pool:
        yield pool


@pytest.mark.parametrize("target", ["sm_80", "sm_89", "sm_90+pdl", "sm_100+pdl"])
def test_default_tiles_fit_and_do_not_spill(launches, compilers, target):
    found = compilers.map(lambda launch: binary_for(launch, target).compile().problem, launches)
    constants = [
        {name: value for name, value in each.arguments.items() if name.isupper()} for each in launches
    ]
    assert not [(problem, which) for problem, which in zip(found, constants, strict=True) if problem]


@pytest.mark.parametrize(
    ("model", "ranks", "op", "rows", "architecture"),
    [
        ("Qwen3-30B-A3B", 8, "gate_up", 1, 90),
        ("Qwen3-30B-A3B-FP8", 1, "down", 8, 80),
        ("Mixtral-8x7B", 1, "down", 1024, 89),
        ("Gemma-3-12B", 1, "attention", 1024, 90),
        ("Phi-3-mini", 1, "attention", 1, 80),
    ],
)
def test_experts_and_windows_fit_and_stream_in_the_background(model, ranks, op, rows, architecture):
    layer = MODELS[model].shapes(ranks).layer
    shape = layer.attention if op == "attention" else layer[op]
    [launch] = default_launches(DryLauncher(architecture), shape, rows)
    binary = resources(launch, architecture)
    assert binary.problem is None and re.search(r"cp\.async\.cg\.shared\.global .*, (0x10|16)", binary.ptx)


def test_a_share_of_an_odd_vocabulary_does_not_spill():
    [launch] = default_launches(DryLauncher(89), LinearShape(1024, 12289, "bf16"), 512)
    assert resources(launch, 89).problem is None


def test_hopper_streams_weights_and_keys_in_the_background_to_its_matrix_units(launches):
    for launch in launches:
        ptx = binary_for(launch, "sm_90+pdl").compile().ptx
        if launch.kernel in (linear.linear, attention.attend):
            assert re.search(r"cp\.async\.cg\.shared\.global .*, (0x10|16)", ptx)
        if launch.kernel is linear.linear:  # one kind of instruction at every row count
            assert "wgmma.mma_async" in ptx and "mma.sync" not in ptx
        assert "lg2.approx" not in ptx  # too coarse near 1 for the noise


def test_one_attention_binary_serves_a_target_at_every_row_count_and_layout():
    collector = Collector()
    for policy in (FIXED, VARYING):
        dry_target(preset("llama3-8b")[0], collector, CAPACITY, policy=policy)
    names = [launch.kernel.__name__ for launch in collector.launches.values()]
    assert [names.count(name) for name in ("attend", "add_rms_norm")] == [1, 1]


@pytest.mark.parametrize(
    ("ranks", "vocabulary"), [(1, 128256), (4, 32015)]
)  # padding aligns the second's logits
def test_sampling_again_under_constraints_compiles_and_allocates_nothing(ranks, vocabulary):
    collector = Collector()
    runner = dry_target(replace(preset("llama3-8b")[0], vocabulary=vocabulary), collector, CAPACITY, ranks)
    binaries, workspaces = set(collector.launches), dict(collector._workspaces)
    for shape, step in runner.steps.items():
        if shape.sampled:
            step.resample(runner._captured.constraints)
    assert set(collector.launches) == binaries
    assert all(held is workspaces[name] for name, held in collector._workspaces.items())


@pytest.mark.parametrize("dtype", ["fp32", "fp16"])
@pytest.mark.parametrize("op", ["linear", "attention"])
def test_other_types_fit_and_avoid_tf32(dtype, op):
    shape = LinearShape(4096, 4096, dtype) if op == "linear" else AttentionShape(32, 8, 128)
    collector = Collector()
    backend = TritonBackend(Numerics("triton", dtype, dtype), collector)
    collector.capture(lambda: backend._call_on_dummy_operands(shape, 32, backend.default_tile(shape, 32)))
    for launch in collector.launches.values():
        assert resources(launch, 89).problem is None
        assert "tf32" not in resources(launch, 89).ptx


def test_a_default_tile_that_another_triton_spills_is_still_accepted(monkeypatch):
    monkeypatch.setattr("ssd_kernels.triton.backend.resources", lambda *_: SimpleNamespace(problem="spills"))
    backend, shape = TritonBackend(BF16, DryLauncher(90)), AttentionShape(32, 8, 128)
    default = backend.default_tile(shape, 1)
    assert [backend.tile_problem(shape, 1, each) for each in (default, {**default, "stages": 1})] == [
        None,
        "spills",
    ]


def test_tiles_that_overflow_or_spill_are_named():
    shape = LinearShape(4096, 4096, "bf16")
    ada, hopper = (TritonBackend(BF16, DryLauncher(architecture)) for architecture in (89, 90))
    deep = {**ada.default_tile(shape, 1), "block_k": 128, "stages": 8}
    assert "shared memory" in ada.tile_problem(shape, 1, deep)
    assert hopper.tile_problem(shape, 1, deep) is None
    assert "splits=3" in hopper.tile_problem(shape, 1, {**deep, "splits": 3})
    heads = AttentionShape(32, 8, 256)
    assert "spills" in hopper.tile_problem(
        heads, 1, {**ada.default_tile(heads, 1), "block_m": 64, "block_n": 64, "stages": 1}
    )


def test_the_sweep_fails_for_a_launch_that_does_not_fit_unless_it_is_only_tried(monkeypatch):
    monkeypatch.setattr("multiprocessing.get_context", lambda _: SimpleNamespace(Pool=ThreadPool))
    collector, shape = Collector(), LinearShape(4096, 4096, "bf16")
    backend = TritonBackend(BF16, collector)
    backend._call_on_dummy_operands(shape, 1, {**backend.default_tile(shape, 1), "block_k": 128, "stages": 8})
    [failure] = sweep([Recording("deep", collector.launches)], "sm_89", jobs=1)
    assert "shared memory" in failure and failure.endswith("in deep")
    assert not sweep([Recording("deep", tried=collector.launches)], "sm_89", jobs=1)


def quantised_product(launcher, shape):
    return default_launches(launcher, shape, 1)[0]


@pytest.mark.parametrize("target", TARGETS)
def test_the_sweep_compiles_the_binary_that_the_gpu_would_launch(target):
    shape, (architecture, paths) = LinearShape(4096, 4096, "int4-g128-fp16-z"), TARGETS[target]
    real = quantised_product(DryLauncher(architecture, paths), shape)
    assert binary_for(quantised_product(Collector(), shape), target) == specialise(real, architecture)


@pytest.mark.parametrize("form", QUANTISED_FORMATS)
def test_packed_weights_take_the_bytes_that_the_plan_counts(form):
    shape = LinearShape(4096, 4096, form)
    assert counting.kernel_op(quantised_product(DryLauncher(90), shape), [0]).weights == shape.nbytes


def test_a_steps_counts_agree_with_the_models_shapes_and_the_reductions():
    whole, ranks = preset("llama3-70b")[0], 4
    config = replace(whole, layer_specs=whole.layer_specs[:2])
    steps, reduction = counting.steps(config, ranks), ReduceShape(config.hidden, ranks, 2, True, True)
    shapes = config.shapes(ranks)
    for rows, sampled in ((1, 1), (32, 32), (1024, 1)):
        ops, logits = steps[rows], 4 * sampled * shapes.head.outputs * (ranks - 1)
        assert sum(op.weights for op in ops) == shapes.streamed_bytes
        assert (
            sum(op.received for op in ops)
            == 5 * reduction.received_bytes(reduction.default(rows), rows) + logits
        )
        assert any(op.spilled for op in ops) == (rows < 1024)
        assert h100.device_seconds(ops, ranks) > shapes.streamed_bytes / h100.BANDWIDTH


@pytest.mark.parametrize("model", ["Qwen3-30B-A3B-FP8", "Gemma-3-27B"])
def test_a_step_counts_the_chosen_experts_and_the_keys_in_windows(model):
    config = replace(MODELS[model], layer_specs=MODELS[model].layer_specs[4:6])
    steps, shapes = counting.steps(config, 1, context=4096), config.shapes()
    for rows in (1, 8, 32):
        assert sum(op.weights for op in steps[rows]) == pytest.approx(shapes.bytes_read(rows))
    assert sum(op.other for op in steps[1] if op.name == "attend") == shapes.kv_bytes_read(4096, "bf16")
