"""Reads the compiled kernels for what the interpreter cannot show: waits, fences and the order of sums."""

import ctypes
import pkgutil
import re
from importlib import import_module
from inspect import getsource
from types import SimpleNamespace

import pytest
import torch

pytest.importorskip("triton")

import triton

from ssd_kernels.formats import ROUNDED
from ssd_kernels.numerics import Numerics
from ssd_kernels.operands import HeadNorm, LayerCache
from ssd_kernels.peers import PeerBuffers
from ssd_kernels.profiling import layer_cases
from ssd_kernels.profiling.inputs import CaseInputs
from ssd_kernels.settings import SETTINGS_WIDTH
from ssd_kernels.tiles import AttentionShape, ExpertsShape, LinearShape
from ssd_kernels.triton import fast_paths, programs
from ssd_kernels.triton.backend import TritonBackend
from ssd_kernels.triton.fast_paths import DEPENDENT_LAUNCH, NEWER_ASSEMBLER, offered_paths
from ssd_kernels.triton.launcher import DryLauncher, Launch
from ssd_kernels.triton.resources import resources, specialise

HEADS = AttentionShape(16, 2, 128)
QKV, DOWN = LinearShape(8192, 2560, "bf16", heads=HEADS), LinearShape(7168, 8192, "bf16")
EXPERTS = ExpertsShape(2048, 768, "bf16", gated=True, experts=128, active=8)
AWQ = "int4-g128-fp16-z"
WAIT, GLOBAL_ACCESS = "griddepcontrol.wait", r"\b(ld|st|atom|red|cp)\.[\w.:]*global"


def dry(architecture=90, paths=None, activations="bf16", deterministic=True):
    numerics = Numerics("triton", activations, activations, deterministic)
    return TritonBackend(numerics, DryLauncher(architecture, paths))


def launches(backend, step):
    return [work for work in backend.launcher.record(step) if isinstance(work, Launch)]


def op(backend, shape, rows=1, **changes):
    tile = {**backend.default_tile(shape, rows), **changes}
    return launches(backend, lambda: backend._call_on_dummy_operands(shape, rows, tile))


def norms(backend, hidden=8192, ranks=4, post_norm=False):
    """Returns a launch of the plain norm and one of the reduction."""
    zeros = backend.zeros
    parts, out = zeros((ranks, 2, hidden), torch.float32), zeros((2, hidden), backend.buffer_type)
    block = zeros((PeerBuffers.nbytes(2, hidden),), torch.uint8)
    peers = PeerBuffers(1, block, zeros((ranks,), torch.int64), zeros((1,), torch.int32))
    operands = zeros((2, hidden), torch.float32), zeros((hidden,), torch.float32), 1e-5, out
    post = operands[1] if post_norm else None

    def both():
        backend.add_rms_norm(parts, *operands, post_norm=post)
        backend.reduce_rms_norm(peers, 1, *operands, post_norm=post)

    return launches(backend, both)


def compiled(launch, architecture=90):
    return resources(launch, architecture)


def in_order(text, *patterns):
    return re.search("(?s)" + ".*?".join(patterns), text) is not None


@pytest.fixture(scope="module")
def every_kernel():
    backend = dry(deterministic=False)
    inputs = CaseInputs(backend, backend.buffer_type, 0)

    def others():
        layer_cases.embed(inputs, LinearShape(64, 64, "bf16"))
        layout, _ = inputs.layout([[0]], 16)
        cache, gain = (
            LayerCache(*backend.zeros((2, 2, 16, 128), torch.bfloat16)),
            inputs.place(torch.ones(128)),
        )
        backend.rope_write(HEADS, inputs.buffer(1, 2560), layout, gain, cache, HeadNorm(gain, gain, 0.1))
        rows, token = inputs.matrix(1, 5000), inputs.place(torch.zeros(1, dtype=torch.int32))
        settings = backend.zeros((1, SETTINGS_WIDTH), torch.int32)
        backend.record_tokens(token, layout, token)
        backend.constrain(rows, token, token, rows)
        backend.process_logits(rows, layout, settings, token, rows)
        backend.damp_top(rows, layout, settings, 3, 0.5)
        backend.softmax(rows, rows)
        backend.reject(rows, layout, settings, token, rows)
        backend.sample(rows, layout, settings, token)
        backend.mark_nonfinite(rows, token)
        backend.fork(rows, layout, token, None, 1.0, token, token)
        backend.top_tokens(rows, layout, token[None], rows[:, :1])
        backend.copy_slots(cache.keys, token, token, token)
        routing = backend.empty_routing(1, 128, 8)
        backend.route(rows[:, :128], layout, routing)
        backend.sum_experts(inputs.matrix(8, 5000), routing, rows)

    found = [*launches(backend, others), *norms(backend), *op(backend, QKV), *op(backend, QKV, cublas=1)]
    found += [*op(backend, DOWN), *op(backend, DOWN, 1024), *op(backend, EXPERTS)]
    return found + [launch for merge in range(3) for launch in op(dry(), HEADS, merge=merge)]


def before_the_wait(ptx):
    """Returns every instruction that some path from the kernel's entry reaches without passing a wait."""
    lines = [line.partition("//")[0].strip() for line in ptx[ptx.index(".entry") :].splitlines()]
    labels = {line[:-1]: number for number, line in enumerate(lines) if line.endswith(":")}
    reached, starts = set(), [0]
    while starts:
        number = starts.pop()
        while number < len(lines) and number not in reached and not lines[number].startswith(WAIT):
            reached.add(number)
            if jump := re.fullmatch(r"(@\S+\s+)?bra(?:\.uni)?\s+(\S+);", lines[number]):
                starts.append(labels[jump[2]])
                if not jump[1]:
                    break
            number += 1
    return "\n".join(lines[number] for number in sorted(reached))


def test_the_walk_finds_a_path_around_a_wait():
    ptx = (
        f".entry k\n@%p1 bra $L1;\n{WAIT};\nst.global.b32 [%rd1], 0;\n$L1:\nld.global.b32 %r1, [%rd1];\nret;"
    )
    assert re.findall(GLOBAL_ACCESS, before_the_wait(ptx)) == ["ld"]


def test_every_kernel_waits_before_it_touches_memory_or_ends(every_kernel):
    modules = [
        import_module(f"{programs.__name__}.{each.name}") for each in pkgutil.iter_modules(programs.__path__)
    ]
    written = {name for module in modules for name in re.findall(r"@kernel\ndef (\w+)", getsource(module))}
    assert {launch.kernel.__name__ for launch in every_kernel} == written
    for launch in every_kernel:
        ptx = compiled(launch).ptx
        early = before_the_wait(ptx)
        assert launch.arguments["launch_pdl"] and "griddepcontrol.launch_dependents" in ptx
        assert not re.search(GLOBAL_ACCESS, early) and not re.search(r"\b(ret|exit);", early), launch.kernel
        assert "ld.global.nc" not in ptx  # the assembler may move such a load above the wait


def test_a_product_fetches_weights_before_it_waits():
    [fetching], [plain] = op(dry(), DOWN), op(dry(), DOWN, 1024)
    assert "prefetch.global.L2" in before_the_wait(compiled(fetching).ptx)
    assert "prefetch" not in re.findall(r"\b(\w+)\.global", compiled(plain).ptx)


@pytest.mark.parametrize(("architecture", "paths"), [(80, None), (89, None), (90, ())])
def test_the_plain_path_has_no_dependent_launch(architecture, paths):
    launch, _ = norms(dry(architecture, paths))
    assert not launch.arguments["launch_pdl"] and "griddepcontrol" not in compiled(launch, architecture).ptx


@pytest.mark.parametrize("architecture", [80, 90, 100])
def test_the_reduction_releases_and_acquires_across_gpus_before_it_reads_their_parts(architecture):
    ptx = compiled(norms(dry(architecture))[1], architecture).ptx
    head, _, tail = ptx.partition("ld.global.cg")
    assert in_order(head, r"st\.release\.sys", r"ld\.acquire\.sys", r"ld\.volatile", r"bra\s", r"bar\.sync")
    assert ".sys" not in tail and "atom" not in head  # PCIe carries no atomics
    assert ptx[: ptx.index("atom.")].count("ld.global.cg.v4") == 4  # one load from each rank


def test_the_last_program_to_arrive_reads_what_the_others_stored():
    backend = dry()
    for launch in (*op(backend, DOWN), *op(backend, QKV), *op(backend, HEADS, merge=1), norms(backend)[1]):
        stores, _, loads = compiled(launch).ptx.partition("atom.global.gpu.acq_rel.add")
        assert "bar.sync" in stores[stores.rindex("st.global") :]
        assert in_order(loads, r"bar\.sync", r"ld\.global\.cg")


def summed_layouts(launch, size, architecture):
    """Returns the threads' layout of each fp32 value of this size that the kernel adds up."""
    ir = compiled(launch, architecture).ttgir
    names = re.findall(
        rf"arith\.addf[^\n]*\n[^\n]*tt\.reduce\.return[^\n]*\n *\}}\) : \(tensor<{size}xf32, (#\w+)>", ir
    )
    return [re.search(rf"^{name} = (.*)", ir, re.MULTILINE)[1] for name in names]


@pytest.mark.parametrize(
    ("hidden", "activations"), [(8192, "bf16"), (5120, "bf16"), (4096, "fp16"), (2048, "bf16"), (896, "fp32")]
)
def test_both_norms_add_a_rows_squares_in_one_layout(hidden, activations):
    size = triton.next_power_of_2(hidden)
    plain, fused = (summed_layouts(each, size, 90) for each in norms(dry(activations=activations), hidden))
    assert plain == fused and len(plain) == 1


def test_so_they_do_with_a_norm_before_the_residual():
    plain, fused = (summed_layouts(each, 8192, 90) for each in norms(dry(), 5376, post_norm=True))
    assert plain == fused and len(plain) == 2


def test_an_experts_weights_have_a_64_bit_offset():
    [launch] = op(dry(), EXPERTS)
    assert re.search(r"tt\.addptr %weight, %\w+ : !tt\.ptr<bf16>, i64", compiled(launch).ttgir)


@pytest.mark.parametrize("architecture", [80, 90, 100])
def test_every_way_to_merge_adds_a_blocks_weights_in_one_layout(architecture):
    variants = [op(dry(architecture), HEADS, merge=merge)[0] for merge in range(3)]
    first, *others = (summed_layouts(each, "32x64", architecture) for each in variants)
    assert others == [first, first] and len(first) == 1


def test_splits_in_turn_each_start_from_zero_on_the_same_instruction():
    [split], [serial] = op(dry(), DOWN, 1024, serial=0), op(dry(), DOWN, 1024, serial=1)
    kinds = [set(re.findall(r"wgmma\.mma_async\S+", compiled(each).ptx)) for each in (split, serial)]
    assert kinds[0] == kinds[1] and len(kinds[0]) == 1
    ir, ptx = compiled(serial).ttgir, compiled(serial).ptx
    assert in_order(
        ir, r"scf\.for", r"scf\.for", r"warp_group_dot ", r"scf\.yield", r"arith\.addf", r"scf\.yield"
    )
    assert "atom." not in ptx and "fma." not in ptx


@pytest.mark.parametrize(("form", "rows"), [("int8", 1), ("int8", 1024), (AWQ, 1)])
def test_a_product_that_reads_weights_from_registers_ends_before_they_are_overwritten(form, rows):
    [launch] = op(dry(), LinearShape(8192, 2048, form), rows)
    assert set(re.findall(r"wgmma\.wait_group\.sync\.aligned (\d)", compiled(launch).ptx)) == {"0"}


@pytest.mark.parametrize(
    ("architecture", "activations", "form", "instruction"),
    [
        (80, "bf16", "fp8-g128-fp32", "mma.sync"),
        (80, "fp16", AWQ, "mma.sync"),
        (89, "bf16", ROUNDED["int8"], "mma.sync"),
        (90, "bf16", AWQ, "wgmma.mma_async"),
        (100, "bf16", ROUNDED["int4"], "tcgen05.mma"),
    ],
)
def test_quantised_weights_stream_packed_and_are_widened_in_registers(
    architecture, activations, form, instruction
):
    [launch] = op(dry(architecture, activations=activations), LinearShape(8192, 2048, form))
    binary = compiled(launch, architecture)
    assert binary.problem is None and instruction in binary.ptx and "e4m3" not in binary.ptx
    assert re.search(r"async_copy_global_to_local.* -> <\d+x64x4xi32", binary.ttgir)
    widened = r"<{BLOCK_N}x{BLOCK_K}xb?f16, ".format(**launch.arguments)
    assert re.search(widened, binary.ttgir) and not re.search(widened + "#shared", binary.ttgir)
    if architecture < 100:  # Blackwell's operand goes through tensor memory, by rows
        assert launch.arguments["RUN"] == thread_inputs(binary.ttgir)


def thread_inputs(ttgir):
    """Returns how many neighbouring inputs a thread gives the matrix instruction. It sets a sum's order."""
    [count] = set(re.findall(r"kWidth = (\d+)", ttgir))
    return int(count)


def test_a_quantised_product_deals_its_inputs_to_threads_alike_at_every_row_count():
    launches = [
        op(dry(80, activations="fp16"), LinearShape(8192, 2048, AWQ), rows)[0] for rows in (1, 32, 1024)
    ]
    assert len({thread_inputs(compiled(each, 80).ttgir) for each in launches}) == 1


def test_a_triton_without_the_newer_assembler_still_opens_hopper(monkeypatch, tmp_path):
    monkeypatch.setattr(
        triton.knobs.nvidia.knob_descriptors["ptxas_blackwell"], "default_path", str(tmp_path / "no")
    )
    assert offered_paths(90) == (DEPENDENT_LAUNCH,) and not fast_paths.has_newer_assembler()


@pytest.mark.parametrize(
    ("architecture", "driver", "own_assembler", "expected"),
    [
        (90, 13000, False, (NEWER_ASSEMBLER, DEPENDENT_LAUNCH)),
        (90, 12080, False, (DEPENDENT_LAUNCH,)),
        (90, 13000, True, (DEPENDENT_LAUNCH,)),
        (100, 13000, False, (DEPENDENT_LAUNCH,)),
        (89, 13000, False, ()),
    ],
)
def test_which_paths_are_offered(monkeypatch, architecture, driver, own_assembler, expected):
    library = SimpleNamespace(cuDriverGetVersion=lambda version: setattr(version._obj, "value", driver))
    monkeypatch.setattr(ctypes, "CDLL", lambda name: library)
    monkeypatch.setattr(fast_paths, "has_newer_assembler", lambda: True)
    if own_assembler:
        monkeypatch.setenv("TRITON_PTXAS_PATH", "ptxas")
    assert offered_paths(architecture) == expected


@pytest.mark.skipif(not fast_paths.has_newer_assembler(), reason="This Triton ships no CUDA 13 assembler.")
def test_the_newer_assembler_builds_only_the_launches_that_ask_for_it():
    def is_newer(paths):
        binary = specialise(norms(dry(90, paths), hidden=64)[0], 90)
        with fast_paths.assembler_for(binary.options):
            cubin = triton.compile(binary.source, target=binary.target, options=binary.options).asm["cubin"]
        return b"release 13." in cubin

    assert is_newer([NEWER_ASSEMBLER]) and not is_newer([])
    assert triton.knobs.nvidia.ptxas.version.startswith("12.")
