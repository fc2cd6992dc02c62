import os
import platform
import subprocess
from types import SimpleNamespace

import pytest

from ssd_runtime.hardware.host import probe_cpu, probe_memory
from ssd_runtime.hardware.machine import GIB


@pytest.fixture
def root(tmp_path, monkeypatch):
    """Writes files below a stand-in root, on a Linux with 8 logical cores and 64 GiB."""
    monkeypatch.setattr(platform, "system", lambda: "Linux")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=64 * GIB, available=60 * GIB))

    def write(files):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")
        return tmp_path

    return write


def smt_pairs():
    name = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    return {name.format(core): f"{core // 2 * 2}-{core // 2 * 2 + 1}" for core in range(8)}


def test_physical_cores_come_first_and_by_node(root):
    nodes = {
        f"sys/devices/system/node/node{n}/cpulist": cores for n, cores in enumerate(("0-1,4-5", "2-3,6-7"))
    }
    cpu = probe_cpu(root(smt_pairs() | nodes))
    assert cpu.cores == (0, 4, 2, 6, 1, 5, 3, 7)
    assert (cpu.physical_cores, cpu.fast_cores, cpu.usable_cores) == (4, 4, 8)
    assert cpu.numa_nodes == ((0, 1, 4, 5), (2, 3, 6, 7))


def test_a_sibling_is_physical_where_its_twin_is_not_allowed(root, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {1, 2, 3})
    cpu = probe_cpu(root(smt_pairs()))
    assert (cpu.cores, cpu.physical_cores) == ((1, 2, 3), 2)


@pytest.mark.parametrize(
    ("info", "name", "features"),
    [
        (
            "model name\t: Big   Chip\nflags\t: fpu avx2 avx512_bf16\n\nflags: sve",
            "Big Chip",
            ("avx2", "avx512_bf16"),
        ),
        (
            "Features\t: fp asimd sve\nCPU implementer\t: 0x41\nCPU part\t: 0xd4f",
            "0x41 0xd4f",
            ("asimd", "sve"),
        ),
    ],
)
def test_name_and_vector_instructions(root, info, name, features):
    cpu = probe_cpu(root({"proc/cpuinfo": info}))
    assert cpu.name.endswith(name)
    assert cpu.features == features


def test_the_tightest_cgroup_v2_ancestor_binds(root):
    pod = "sys/fs/cgroup/pod"
    folder = root(
        {
            "proc/self/cgroup": "0::/pod/box",
            f"{pod}/cpu.max": "250000 100000",
            f"{pod}/box/cpu.max": "max 100000",
            f"{pod}/box/memory.max": "max",
            f"{pod}/memory.max": 8 * GIB,
            f"{pod}/memory.current": 7 * GIB,
            f"{pod}/memory.stat": f"anon {2 * GIB}\nactive_file {GIB}\ninactive_file {4 * GIB}",
        }
    )
    cpu, memory = probe_cpu(folder), probe_memory(folder)
    assert (cpu.quota, cpu.usable_cores) == (2.5, 2)
    assert (memory.limit, memory.available, memory.total) == (8 * GIB, 6 * GIB, 64 * GIB)


@pytest.mark.parametrize(
    ("high", "most", "limit"), [(4 * GIB, "max", 4), (4 * GIB, 8 * GIB, 4), ("max", 8 * GIB, 8)]
)
def test_the_limit_past_which_memory_is_throttled_binds(root, high, most, limit):
    files = {"memory.high": high, "memory.max": most, "memory.current": GIB}
    group = {f"sys/fs/cgroup/unit/{name}": value for name, value in files.items()}
    memory = probe_memory(root({"proc/self/cgroup": "0::/unit", **group}))
    assert (memory.limit, memory.available) == (limit * GIB, (limit - 1) * GIB)


@pytest.mark.parametrize(
    ("quota", "limit", "cores", "available"), [(50000, 4 * GIB, 1, 3 * GIB), (-1, 2**63 - 4096, 8, 60 * GIB)]
)
def test_cgroup_v1_as_a_container_sees_it(root, quota, limit, cores, available):
    folder = root(
        {
            "proc/self/cgroup": "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc",
            "sys/fs/cgroup/cpu/cpu.cfs_quota_us": quota,
            "sys/fs/cgroup/cpu/cpu.cfs_period_us": 100000,
            "sys/fs/cgroup/memory/memory.limit_in_bytes": limit,
            "sys/fs/cgroup/memory/memory.usage_in_bytes": GIB,
        }
    )
    assert (probe_cpu(folder).usable_cores, probe_memory(folder).available) == (cores, available)


def test_macos_cannot_pin(root, monkeypatch):
    monkeypatch.delattr(os, "sched_getaffinity")
    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    monkeypatch.setattr(platform, "machine", lambda: "arm64")
    monkeypatch.setattr(subprocess, "run", lambda *_, **__: SimpleNamespace(stdout="Apple M3\n"))
    cpu = probe_cpu(root({}))
    assert (cpu.name, cpu.features, cpu.can_pin, len(cpu.cores)) == (
        "Apple M3",
        ("asimd", "asimddp"),
        False,
        os.cpu_count(),
    )
