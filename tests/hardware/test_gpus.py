import os
import re
from pathlib import Path

import pynvml
import pytest

import ssd_runtime.hardware
from ssd_runtime.hardware.machine import GIB
from ssd_runtime.hardware.nvml import energy_joules, other_processes
from ssd_runtime.hardware.probe import probe_machine
from support.nvml import L40S, FakeGpu, FakeNvml, h100_node, install, l40s_node, mig_node, no_driver


def seen(monkeypatch, fake, visible=None):
    install(monkeypatch, fake, visible=visible)
    machine = probe_machine()
    assert fake.sessions == 0
    return machine


def test_every_nvml_name_exists():
    source = "".join(path.read_text() for path in Path(ssd_runtime.hardware.__file__).parent.glob("*.py"))
    names = set(re.findall(r"pynvml\.(\w+)", source))
    assert len(names) > 20
    assert [name for name in names if not hasattr(pynvml, name)] == []


def test_links(monkeypatch):
    assert seen(monkeypatch, h100_node()).links[0][1:] == ("nvswitch",) * 7
    assert seen(monkeypatch, l40s_node()).links[0][1:] == ("pcie-host", "pcie-socket", "pcie-socket")
    bridged = FakeNvml(FakeGpu(nvlinks=ends) for ends in ([None, 2], [None], [None, 0]))
    assert seen(monkeypatch, bridged).links[0][1:] == ("pcie-host", "nvlink")


@pytest.mark.parametrize(
    ("visible", "expected"),
    [
        ("3,1", [3, 1]),
        (" 2 , 0,", [2, 0]),
        ("0,2,-1,1", [0, 2]),
        ("1,9,2", [1]),
        ("1,1", []),
        ("", []),
        ("none", []),
        ("GPU-", []),
        ("{2},{0:.12}", [2, 0]),
    ],
)
def test_visible_devices(monkeypatch, visible, expected):
    fake = l40s_node()
    machine = seen(monkeypatch, fake, visible.format(*(gpu.uuid for gpu in fake.gpus)))
    assert [gpu.nvml_index for gpu in machine.gpus] == expected
    assert [gpu.device for gpu in machine.gpus] == [f"cuda:{n}" for n in range(len(expected))]
    assert expected or "hides every GPU" in machine.notes[-1]


def test_memory_and_links_follow_reordered_devices(monkeypatch):
    fake = l40s_node()
    fake.gpus[3].processes = {77: 40 * GIB, os.getpid(): GIB}
    machine = seen(monkeypatch, fake, "3,0,2")
    busy = machine.gpus[0]
    assert (busy.uuid, busy.processes, busy.memory_total - busy.memory_free) == (
        fake.gpus[3].uuid,
        (77,),
        41 * GIB,
    )
    assert machine.links[0][1:] == ("pcie-socket", "pcie-host")


def test_cuda_numbers_unlike_gpus_in_its_own_order(monkeypatch):
    fake = FakeNvml([FakeGpu(L40S, capability=(8, 9)), FakeGpu("NVIDIA A100", capability=(8, 0)), FakeGpu()])
    guessed = seen(monkeypatch, fake)
    assert guessed.gpus[0].nvml_index == 2
    assert "CUDA_DEVICE_ORDER" in guessed.notes[-1]
    fake.cuda_order = [2, 1, 0]
    assert [gpu.nvml_index for gpu in seen(monkeypatch, fake, "1,2").gpus] == [1, 0]
    monkeypatch.setenv("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    assert [gpu.nvml_index for gpu in probe_machine().gpus] == [1, 2]


def test_cuda_follows_the_bus_where_nvml_does_not(monkeypatch):
    fake = FakeNvml([FakeGpu(bus="00000001:18:00.0"), FakeGpu(bus="00000000:DB:00.0")])
    assert [gpu.nvml_index for gpu in seen(monkeypatch, fake).gpus] == [1, 0]


def test_mig_gives_one_instance(monkeypatch):
    fake = mig_node()
    first, second = fake.gpus[0].instances
    machine = seen(monkeypatch, fake)
    assert [(gpu.uuid, gpu.mig, gpu.memory_free) for gpu in machine.gpus] == [
        (first.uuid, True, first.memory)
    ]
    assert "one instance" in machine.notes[-1]
    assert [gpu.uuid for gpu in seen(monkeypatch, fake, second.uuid).gpus] == [second.uuid]
    empty = seen(monkeypatch, mig_node(0))
    assert empty.gpus == ()
    assert "has no instance" in empty.notes[-1]


def test_refused_queries_are_unknown_not_zero(monkeypatch):
    refused = {
        f"nvmlDeviceGet{name}" for name in ("MemoryInfo", "ComputeRunningProcesses", "TopologyCommonAncestor")
    }
    machine = seen(monkeypatch, FakeNvml(FakeGpu(refused=refused) for _ in range(2)))
    gpu = machine.gpus[0]
    assert (gpu.memory_total, gpu.memory_free, gpu.processes, machine.links[0][1]) == (
        None,
        None,
        None,
        "unknown",
    )
    assert "free: unknown" in str(machine)


def test_no_driver_a_broken_driver_and_a_lost_gpu(monkeypatch):
    assert seen(monkeypatch, no_driver()).notes[-1] == "No NVIDIA driver is installed."
    broken = seen(monkeypatch, FakeNvml([FakeGpu()], pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH))
    assert broken.gpus == ()
    assert "mismatch" in broken.notes[-1]
    machine = seen(monkeypatch, FakeNvml([FakeGpu(lost=True), FakeGpu()]))
    assert [gpu.nvml_index for gpu in machine.gpus] == [1]
    assert "GPU 0 does not answer" in machine.notes[-1]


def test_energy_needs_every_counter(monkeypatch):
    fake = FakeNvml([FakeGpu(millijoules=1500), FakeGpu(millijoules=250), FakeGpu(millijoules=9)])
    gpus = seen(monkeypatch, fake).gpus
    assert energy_joules(gpus[:2]) == 1.75
    assert energy_joules([]) is None
    fake.gpus[1].refused = {"nvmlDeviceGetTotalEnergyConsumption"}
    assert energy_joules(gpus) is None


@pytest.mark.parametrize(
    ("listed", "ours", "others"),
    [
        ([10], 1, None),
        ([10, 11], 1, None),  # one process, under two of its threads
        ([10, 11, 99], 2, None),
        ([11, 99], 1, (99,)),
        ([11, 20, 99], 2, (99,)),
        ([5000], 1, None),  # ours, under the host's id
        ([5000], 0, (5000,)),
        ([11, 5000], 2, None),
        ([5000, 5001, 5002], 2, (5000, 5001, 5002)),
    ],
)
def test_other_processes(monkeypatch, listed, ours, others):
    (gpu,) = seen(monkeypatch, FakeNvml([FakeGpu(processes=dict.fromkeys(listed, GIB))])).gpus
    assert other_processes({gpu: ours}, {10: 10, 11: 10, 20: 20}).get(0) == others
