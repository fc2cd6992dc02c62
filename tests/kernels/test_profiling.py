"""The checks must pass a right back end and fail a wrong one."""

import math

import pytest
import torch

from ssd_kernels.backend import Backend
from ssd_kernels.numerics import Numerics
from ssd_kernels.profiling import check_ops, multiply_rate, open_bench, read_bandwidth
from ssd_kernels.reference import ReferenceBackend
from ssd_kernels.tiles import AttentionShape, ExpertsShape, LinearShape
from support.cpu_backends import cpu_backend, every_instruction_set

OPS = sorted(Backend.__abstractmethods__ - {"pack"})
JOINED = {"linear_rope": {"linear", "rope_write"}, "masked_sampling": {"process_logits", "reject", "sample"}}
SHAPES = [
    LinearShape(96, 600, "bf16"),
    LinearShape(96, 300, "int8", gated=True),
    AttentionShape(4, 2, 16),
    AttentionShape(4, 2, 16, window=24),
    ExpertsShape(96, 300, "bf16", experts=6, active=2),
    ExpertsShape(96, 40, "int8", gated=True, experts=7, active=3),
]


def failures(backend):
    return {check.name.split()[0] for check in check_ops(backend, ["fp32"]) if not check.ok}


@every_instruction_set
def test_the_cpu_back_end_passes_a_check_of_every_op(instructions):
    checks = check_ops(cpu_backend(instructions, activations="bf16", kv="bf16"), ["bf16", "int8"])
    assert {check.name.split()[0] for check in checks} == {*OPS, *JOINED}
    assert [check for check in checks if not check.ok] == []


@pytest.mark.parametrize("broken", [OPS[::2], OPS[1::2]])
def test_ops_that_do_nothing_are_named(broken):
    backend = cpu_backend()
    for op in broken:
        setattr(backend, op, lambda *_, **__: None)
    assert failures(backend) == {*broken, *(name for name, ops in JOINED.items() if ops & {*broken})}


def test_a_write_past_the_end_of_a_row_is_caught():
    class Overrunning(ReferenceBackend):
        def softmax(self, scores, out):
            super().softmax(scores, out)
            out.as_strided((1,), (1,), out.storage_offset() + out.shape[1]).zero_()

    assert failures(Overrunning(Numerics("reference"))) == {"softmax"}


@pytest.mark.parametrize("shape", SHAPES, ids=lambda shape: shape.key)
def test_a_bench_checks_every_output_and_reads_its_copies_in_turn(shape, monkeypatch):
    backend = cpu_backend()
    bench = open_bench(backend, shape, cold_bytes=1 << 20, context=40)
    assert bench.check(1).ok and bench.check(50).ok
    real, read = getattr(backend, shape.op), []

    def spoil_last_output(*operands):
        real(*operands)
        read.append(tuple(map(id, operands[1:-2])))
        backend.call_torch(lambda: operands[-2][-1, -1].add_(1))

    monkeypatch.setattr(backend, shape.op, spoil_last_output)
    assert bench.seconds(3, samples=1) > 0
    assert len(set(read)) * bench.nbytes >= 1 << 20
    assert not bench.check(3).ok


@pytest.mark.parametrize("name", ["cpu", "reference"])
def test_limits_are_measured_on_any_back_end(name):
    backend = cpu_backend(threads=1) if name == "cpu" else ReferenceBackend(Numerics(name))
    state = torch.get_rng_state()
    for rate in (read_bandwidth(backend, 0, 1 << 20), multiply_rate(backend, "fp32", 0)):
        assert 0 < rate < math.inf
    assert torch.equal(torch.get_rng_state(), state)
