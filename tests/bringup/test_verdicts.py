"""Each stand-in machine gets the right verdict, with its fault named and nothing else."""

import threading

import pynvml
import pytest

from ssd_runtime.errors import EngineError
from ssd_runtime.workers.link import LinkError
from ssd_tune.bringup import inspection
from ssd_tune.bringup.measure.protocol import Durations
from ssd_tune.report.bringup import bringup_page
from support import nvml
from support.bringup import HealthNvml, findings_of, inspect, problems

GIB = 2**30


@pytest.fixture
def node():
    return nvml.h100_node(4, kind=HealthNvml)


def test_a_healthy_node_passes_and_every_finding_is_complete(monkeypatch):
    node = nvml.h100_node(8, kind=HealthNvml)
    record = inspect(monkeypatch, node, expected_gpus=8)
    assert (record.status, problems(record)) == ("pass", set())
    assert record.verdict.startswith("Healthy")
    assert [check.name for check in record.checks if check.status == "skipped"] == ["selftest"]
    assert all(each.value and each.threshold and each.remedy for c in record.checks for each in c.findings)
    assert findings_of(record, "driver")["Machine"].value == "570.86.15, for CUDA up to 12.8"
    assert findings_of(record, "pcie")["GPU 7"].value == "Gen5 x16"  # idle, it would read Gen1
    assert len(record.facts.links) == 1 + 8 + 28 + 1
    assert node.sessions == 0


@pytest.mark.parametrize(
    ("field", "value", "check", "status", "text"),
    [
        ("reasons", pynvml.nvmlClocksEventReasonHwThermalSlowdown, "throttling", "fail", "thermal slowdown"),
        ("reasons", pynvml.nvmlClocksEventReasonHwPowerBrakeSlowdown, "throttling", "fail", "power brake"),
        ("reasons", pynvml.nvmlClocksEventReasonSwThermalSlowdown, "throttling", "warn", "thermal cap"),
        ("clock", 900, "throttling", "warn", "900 MHz of 1,980"),
        ("memory_clock", 1593, "throttling", "warn", "memory at 1,593 MHz"),
        ("power_limit", 350, "power_limit", "warn", "350 of 700 W"),
        ("pcie", (5, 4), "pcie", "fail", "Gen5 x4, but capable of Gen5 x16"),
        ("pcie", (3, 16), "pcie", "fail", "Gen3 x16"),
        ("uncorrected", 2, "ecc", "fail", "2 uncorrected"),
        ("corrected", 5000, "ecc", "warn", "5000 corrected"),
        ("remapped", (0, 1, 1, 0), "remapped_rows", "fail", "pending"),
        ("remapped", (0, 1, 0, 1), "remapped_rows", "fail", "has failed"),
        ("remapped", (0, 9, 0, 0), "remapped_rows", "warn", "9 uncorrectable"),
        ("speed", 0.85, "siblings", "warn", "bandwidth 86%"),
        ("wrong_kernel", True, "kernels", "fail", "linear bf16"),
    ],
)
def test_one_fault_on_one_gpu(monkeypatch, node, field, value, check, status, text):
    setattr(node[2], field, value)
    record = inspect(monkeypatch, node)
    assert (record.status, problems(record)) == (status, {(check, "GPU 2", status)})
    assert text in findings_of(record, check)["GPU 2"].value
    assert "GPU 2" in record.verdict


def test_an_old_driver_gives_its_throttle_reasons_under_the_old_name(monkeypatch, node):
    node[0].reasons = pynvml.nvmlClocksEventReasonHwSlowdown
    node.gpus[0].refused = {"nvmlDeviceGetCurrentClocksEventReasons"}
    assert problems(inspect(monkeypatch, node)) == {("throttling", "GPU 0", "fail")}


def test_gpus_that_are_all_slow_fail_against_the_specification(monkeypatch, node):
    for index in range(4):
        node[index].speed = 0.3
    checks = ("memory_bandwidth", "matrix_throughput")
    assert problems(inspect(monkeypatch, node)) == {(c, f"GPU {n}", "fail") for c in checks for n in range(4)}


def test_a_dead_nvlink(monkeypatch, node):
    node.gpus[1].nvlinks[7] = None
    record = inspect(monkeypatch, node)
    assert (record.status, problems(record)) == ("fail", {("nvlink", "GPU 1", "fail")})
    assert findings_of(record, "nvlink")["GPU 1"].value == "17 of 18 up; down: link 7"


@pytest.mark.parametrize(("name", "status"), [("NVIDIA H200", "fail"), ("NVIDIA H200 NVL", "warn")])
def test_a_gpu_with_every_nvlink_down_fails_unless_it_is_a_card(monkeypatch, node, name, status):
    for gpu in node.gpus:
        gpu.name = name
    node.gpus[1].nvlinks = [None] * 18
    assert findings_of(inspect(monkeypatch, node), "nvlink")["GPU 1"].status == status


def test_cards_with_no_bridge_have_no_dead_nvlink(monkeypatch):
    node = HealthNvml(nvml.FakeGpu("NVIDIA A100 80GB PCIe", nvlinks=[None] * 12) for _ in range(2))
    record = inspect(monkeypatch, node)
    assert (record.status, findings_of(record, "nvlink")["GPU 0"].status) == ("pass", "skipped")


def test_a_busy_gpu_warns_but_is_not_failed_for_being_slow(monkeypatch, node):
    node.gpus[0].processes, node[0].speed = {4242: 30 * GIB}, 0.2
    record = inspect(monkeypatch, node)
    assert record.status == "warn"
    assert {subject for _, subject, _ in problems(record)} == {"GPU 0"}
    assert findings_of(record, "other_processes")["GPU 0"].value == "pid 4242, leaving 49.6 GiB free"
    row_cost = findings_of(record, "row_cost")
    assert ["Other work" in row_cost[gpu].remedy for gpu in ("GPU 0", "GPU 1")] == [True, False]
    assert record.figures.gpu_bandwidth > 2.9e12  # from the idle ones
    assert "may be too low" not in record.outlook_basis


def test_predictions_from_busy_gpus_alone_say_so(monkeypatch, node):
    for gpu in node.gpus:
        gpu.processes = {4242: 30 * GIB}
    assert "may be too low" in inspect(monkeypatch, node).outlook_basis


def test_a_full_gpu_is_left_alone(monkeypatch, node):
    node.gpus[3].processes = {4242: 78 * GIB}
    record = inspect(monkeypatch, node)
    assert problems(record) == {("other_processes", "GPU 3", "warn")}
    assert findings_of(record, "completion")["GPU 3"].status == "skipped"
    links = findings_of(record, "links")
    assert (links["GPU 0 ↔ 3"].status, links["GPU 0 ↔ 2"].status) == ("skipped", "pass")


def test_mig_warns_and_is_judged_as_a_share_of_its_board(monkeypatch):
    record = inspect(monkeypatch, nvml.mig_node(kind=HealthNvml))
    assert (record.status, problems(record)) == ("warn", {("mig", "GPU 0", "warn")})
    assert "1,675 GB/s" in findings_of(record, "memory_bandwidth")["GPU 0"].threshold
    assert findings_of(record, "ecc")["GPU 0"].status == "pass"  # asked of the board


def test_queries_that_are_not_supported_are_unknown_and_skipped(monkeypatch, node):
    health = {name for name in vars(HealthNvml) if name.startswith("nvmlDevice")}
    for gpu in node.gpus:
        gpu.refused = health | {"nvmlDeviceGetNvLinkState", "nvmlDeviceGetComputeRunningProcesses"}
    record = inspect(monkeypatch, node)
    assert record.status == "pass"
    for check in ("power_limit", "ecc", "remapped_rows", "nvlink", "throttling", "pcie", "other_processes"):
        finding = findings_of(record, check)["GPU 1"]
        assert (finding.status, finding.value[:7]) == ("skipped", "unknown"), check
    assert record.facts.health[1].ecc_uncorrected is None


def test_with_no_driver_it_reports_on_the_cpu_and_says_so(monkeypatch):
    record = inspect(monkeypatch, nvml.no_driver(kind=HealthNvml), host={"cores": 4, "memory_gib": 16})
    assert record.status == "pass"
    assert "No GPU is usable, so this report is about the CPU." in record.verdict
    assert [link.kind for link in record.facts.links] == ["socket", "loopback"]
    fits = {each.model: each.fits for each in record.outlook}
    assert (fits["smollm2"], fits["llama3-70b"]) == (True, False)
    assert record.outlook[0].command == "ssd-tune search model=smollm2"


@pytest.mark.parametrize(
    ("error", "gpus", "status"),
    [
        (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, 2, "warn"),
        (pynvml.NVML_ERROR_DRIVER_NOT_LOADED, 0, "warn"),
        (pynvml.NVML_ERROR_DRIVER_NOT_LOADED, 2, "fail"),
        (pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH, 2, "fail"),
    ],
)
def test_a_driver_that_is_missing_or_broken(monkeypatch, error, gpus, status):
    node = HealthNvml([nvml.FakeGpu() for _ in range(gpus)], error)
    assert problems(inspect(monkeypatch, node)) == {("driver", "Machine", status)}


def test_a_driver_that_hangs(monkeypatch, node):
    released = threading.Event()
    node.nvmlInit = lambda: released.wait() and nvml.refuse()
    monkeypatch.setattr(inspection, "DURATIONS", Durations(timeout=0.2))
    try:
        record = inspect(monkeypatch, node)
    finally:
        released.set()
    assert problems(record) == {("driver", "Machine", "fail")}


@pytest.mark.parametrize(
    ("expected", "visible", "status"), [(8, None, "fail"), (4, "0,1", "fail"), (2, None, "warn")]
)
def test_the_expected_number_of_gpus(monkeypatch, node, expected, visible, status):
    record = inspect(monkeypatch, node, expected_gpus=expected, visible=visible)
    assert problems(record) == {("gpu_count", "Machine", status)}


def test_a_gpu_that_fell_off_the_bus(monkeypatch, node):
    node.gpus[1].lost = True
    assert problems(inspect(monkeypatch, node)) == {("gpu_count", "GPU 1", "fail")}


def test_gpus_keep_nvidia_smis_numbers_when_cuda_reorders_them(monkeypatch, node):
    node[3].uncorrected = 1
    assert problems(inspect(monkeypatch, node, visible="3,1")) == {("ecc", "GPU 3", "fail")}


@pytest.mark.parametrize(
    "error", [EngineError("CUDA error: illegal access"), LinkError("was silent for 180 s")]
)
def test_a_gpu_that_fails_while_measured_keeps_its_figures_and_spares_the_others(monkeypatch, node, error):
    node[1].error = error
    record = inspect(monkeypatch, node)
    assert problems(record) == {("completion", "GPU 1", "fail")}
    assert findings_of(record, "completion")["GPU 1"].value == f"While multiplying matrices: {error}"
    assert findings_of(record, "memory_bandwidth")["GPU 1"].status == "pass"
    assert findings_of(record, "matrix_throughput")["GPU 1"].value == "unknown"


def test_a_link_that_lags(monkeypatch, node):
    node.link_speeds["GPU 1 ↔ 3"] = 0.4
    assert problems(inspect(monkeypatch, node)) == {("siblings", "GPU 1 ↔ 3", "fail")}


def test_a_link_that_fails_ends_the_link_tests(monkeypatch, node):
    node.link_speeds["GPU 1 ↔ 2"] = EngineError("NCCL error")
    record = inspect(monkeypatch, node)
    assert problems(record) == {("links", "GPU 1 ↔ 2", "fail")}
    assert findings_of(record, "links")["GPU 2 ↔ 3"].value == "not tried after GPU 1 ↔ 2 failed"


def test_level_full_runs_the_self_test_on_each_gpu(monkeypatch, node):
    node[0].wrong_kernel = True
    record = inspect(monkeypatch, node, level="full")
    statuses = [each.status for each in findings_of(record, "selftest").values()]
    assert statuses == ["fail", "pass", "pass", "pass"]


def test_a_weak_host_warns(monkeypatch, node):
    record = inspect(monkeypatch, node, host={"features": ("avx",), "quota": 2.0})
    assert problems(record) == {("vector_instructions", "CPU", "warn"), ("container", "CPU", "warn")}


def test_predictions_follow_the_measured_rates(monkeypatch, node):
    def plain_speed():
        return next(
            each.plain_speed for each in inspect(monkeypatch, node).outlook if each.model == "llama3-70b"
        )

    healthy = plain_speed()
    for index in range(4):
        node[index].speed = 0.5
    assert 0.5 < plain_speed() / healthy < 0.65  # fixed costs do not slow down


def test_the_page_of_a_machine_with_one_gpu_has_no_all_reduce(monkeypatch):
    page = bringup_page(inspect(monkeypatch, nvml.h100_node(1, kind=HealthNvml)))
    assert "<dt>Memory bandwidth</dt>" in page and "<dt>All-reduce</dt>" not in page
