import pytest

from ssd_kernels.numerics import Numerics
from ssd_runtime.errors import InputError, OutOfMemory
from ssd_runtime.hardware import defaults
from ssd_runtime.hardware.binding import assign
from ssd_runtime.hardware.defaults import assign_spec, default_numerics, default_spec, spec_needs
from ssd_runtime.hardware.key import hardware_key
from ssd_runtime.hardware.machine import GIB, Cpu
from ssd_runtime.placement import Binding, Device, Placement
from ssd_runtime.policy import Policy, Strategy
from support.nvml import (
    L40S,
    FakeGpu,
    FakeNvml,
    h100_node,
    install,
    install_host,
    l40s_node,
    mig_node,
    no_driver,
)
from support.sketches import preset_sources

AR, SD, SSD = (Policy.always(Strategy(mode)) for mode in ("ar", "sd", "ssd"))
FOUR_AND_ONE = Placement("gpu", 4, draft="gpu")


@pytest.fixture(autouse=True)
def _large_host(monkeypatch):
    install_host(monkeypatch)
    install(monkeypatch, no_driver())


def boards(assignment):
    return [gpu.nvml_index for gpu in assignment.gpus]


def test_roles_get_cores_of_their_own():
    ranks = (Device("cpu", (0, 1), True), Device("cpu", (2, 3), True))
    assert assign(Placement("cpu", 2, 2, "cpu", 3)).binding == Binding(ranks, Device("cpu", (4, 5, 6), True))


@pytest.mark.parametrize(
    ("host", "warning"),
    [
        ({"cores": 2}, "needs 4 cores and this process may use 2"),
        ({"can_pin": False}, "cannot pin"),
        ({"quota": 4.0}, ""),
    ],
)
def test_when_cores_are_not_pinned(monkeypatch, caplog, host, warning):
    install_host(monkeypatch, **host)
    ranks = assign(Placement("cpu", 4)).binding.ranks
    assert [(len(rank.cores), rank.pin) for rank in ranks] == [(1, False)] * 4
    assert warning in caplog.text if warning else not caplog.text


def test_busy_gpus_are_passed_over(monkeypatch):
    fake = install(monkeypatch, h100_node())
    fake.gpus[0].processes, fake.gpus[2].processes = {7: GIB // 4}, {8: 70 * GIB}
    binding = assign(FOUR_AND_ONE).binding
    assert [each.name for each in (*binding.ranks, binding.draft)] == [f"cuda:{n}" for n in (1, 3, 4, 5, 6)]


def test_the_best_linked_gpus_are_chosen_among_reordered_ones(monkeypatch):
    install(monkeypatch, l40s_node(), visible="0,2,3")
    assignment = assign(Placement("gpu", 2, draft="gpu"))
    assert boards(assignment) == [2, 3, 0]
    assert assignment.binding.draft.name == "cuda:0"
    assert str(hardware_key(assignment)) == f"2 x {L40S} over pcie + 1 x {L40S}"


def test_room_for_the_weights_counts_before_links(monkeypatch):
    fake = FakeNvml([FakeGpu(nvlinks=[1]), FakeGpu(nvlinks=[0]), FakeGpu()])
    install(monkeypatch, fake)
    spec = default_spec(preset_sources("llama3-70b")[0], None, AR)
    assert boards(assign_spec(spec)) == [0, 1]
    fake.gpus[1].memory = 40 * GIB
    assert boards(assign_spec(spec)) == [0, 2]


@pytest.mark.parametrize(
    ("fake", "cause"),
    [
        (no_driver(), "No NVIDIA driver"),
        (mig_node(), "one instance"),
        (FakeNvml([FakeGpu(), FakeGpu(L40S)]), "one kind"),
    ],
)
def test_missing_gpus_are_explained(monkeypatch, fake, cause):
    install(monkeypatch, fake)
    with pytest.raises(InputError, match=f"needs 2 GPUs.*{cause}"):
        assign(Placement("gpu", 2))


@pytest.mark.parametrize(
    ("fake", "preset", "policy", "expected"),
    [
        (h100_node(), "llama3-70b", SSD, "2 GPUs + 1 GPU"),
        (l40s_node(), "llama3-70b", SSD, "4 GPUs + 16 cores"),
        (h100_node(1), "llama3-8b", SSD, "1 GPU + 16 cores"),
        (mig_node(), "llama3-8b", SD, "1 GPU, shared"),
        (no_driver(), "smollm2", SD, "64 cores, shared"),
        (no_driver(), "smollm2", SSD, "48 cores + 16 cores"),
    ],
)
def test_default_placement(monkeypatch, fake, preset, policy, expected):
    install(monkeypatch, fake)
    spec = default_spec(*preset_sources(preset), policy)
    assert str(spec.placement) == expected
    assert spec.numerics.backend == ("triton" if fake.gpus else "cpu")


def test_under_torchrun_only_this_nodes_ranks_need_its_gpus(monkeypatch):
    install(monkeypatch, l40s_node(2))
    names = ("TORCHELASTIC_RUN_ID", "RANK", "LOCAL_RANK", "GROUP_RANK", "MASTER_ADDR")
    for name, value in (dict.fromkeys(names, "0") | {"WORLD_SIZE": "4", "LOCAL_WORLD_SIZE": "2"}).items():
        monkeypatch.setenv(name, value)
    assignment = assign_spec(default_spec(*preset_sources("llama3-70b"), SD))
    assert [each.name for each in assignment.binding.ranks] == ["cuda:0", "cuda:1"] * 2
    assert str(hardware_key(assignment)) == f"4 x {L40S} over network"


def test_a_cpu_back_end_stays_off_the_gpus(monkeypatch):
    install(monkeypatch, h100_node())
    assert default_spec(*preset_sources("smollm2"), SD, numerics=Numerics("reference")).placement.gpus == 0


def test_the_pool_is_what_the_batch_needs_or_what_is_free(monkeypatch):
    fake, target = install(monkeypatch, h100_node(1)), preset_sources("llama3-8b")[0]
    assert default_spec(target, None, AR, max_batch=3, max_context=100).capacity.kv_pages == 3 * 7
    fake.gpus[0].processes = {7: fake.gpus[0].memory - 20 * GIB}
    spec = default_spec(target, None, AR)
    (rank,) = spec_needs(spec).ranks
    assert rank.page == 2 * 32 * 8 * 128 * 2 * 16
    assert rank.weights == pytest.approx(2 * 8.03e9, rel=0.001)
    assert rank.total(spec.capacity.kv_pages) <= 19 * GIB < rank.total(spec.capacity.kv_pages + 1)
    with pytest.raises(OutOfMemory, match=r"on GPU 0 .* has 19\.0 GiB free"):
        default_spec(target, None, AR, max_context=65536)
    with pytest.raises(OutOfMemory):
        default_spec(target, None, AR, kv_pages=5000)


def test_a_gpu_that_reports_no_memory_uses_the_hosts(monkeypatch):
    install(monkeypatch, FakeNvml([FakeGpu(refused={"nvmlDeviceGetMemoryInfo"})]))
    assert default_spec(*preset_sources("llama3-70b"), SD).placement.gpus == 1
    install_host(monkeypatch, memory_gib=100)
    with pytest.raises(OutOfMemory, match="on the host"):
        default_spec(*preset_sources("llama3-70b"), SD)


def test_a_cpu_target_and_its_draft_share_the_hosts_memory():
    spec = default_spec(*preset_sources("smollm2"), SSD)
    needs = spec_needs(spec)
    (use,) = assign_spec(spec).uses(needs)
    assert use.footprint.page == 2 * 2 * 16 * 64 * (24 * 32 + 30 * 3)
    assert use.footprint.weights == pytest.approx(2 * (1.711e9 + 134.5e6), rel=0.001)


@pytest.mark.parametrize(
    ("device", "features", "dtype", "expected"),
    [
        ("cpu", ("avx512_bf16",), "bf16", Numerics("cpu", "bf16", "bf16")),
        ("cpu", ("avx2",), "bf16", Numerics("cpu", "fp32", "bf16")),
        ("cpu", ("avx512_bf16",), "fp16", Numerics("cpu", "fp32", "fp32")),
        ("cuda:3", (), "fp16", Numerics("triton", "fp16", "fp16")),
    ],
)
def test_default_numerics(monkeypatch, device, features, dtype, expected):
    monkeypatch.setattr(defaults, "probe_cpu", lambda: Cpu("chip", "x86_64", features, (0,), 1))
    assert default_numerics(device, dtype) == expected
