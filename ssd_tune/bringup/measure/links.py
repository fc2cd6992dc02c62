"""Measures every link, one at a time: the draft's socket, each GPU's to the host, and those between ranks."""

import os
import statistics
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import combinations
from pathlib import Path
from typing import Any

from ssd_runtime.errors import EngineError
from ssd_runtime.hardware.machine import Gpu, Machine
from ssd_runtime.workers.messages import encode_json
from ssd_runtime.workers.process import WorkerProcess
from ssd_tune.bringup.facts import DeviceFigures, LinkFigures, gpu_label, is_in_use
from ssd_tune.bringup.measure.devices import Announce
from ssd_tune.bringup.measure.protocol import ACKNOWLEDGE, JOB, Durations, LinkJob
from ssd_tune.wording import printable

WORKER = "ssd_tune.bringup.measure.link_worker"
_SMALL_BYTES, _LARGE_BYTES = 64, 4 * 2**20


@dataclass(frozen=True)
class _Endpoint:
    worker: WorkerProcess
    device: str


def measure_links(
    machine: Machine, devices: Sequence[DeviceFigures], durations: Durations, announce: Announce
) -> list[LinkFigures]:
    """Measures each link. Those after a failure are skipped, since it can leave ranks waiting for good."""
    working = {device.gpu for device in devices if not device.error and not device.skipped}
    gpus = [gpu for gpu in machine.gpus if gpu.index in working]
    measured, failed = [], None
    with ExitStack() as resources:
        folder = Path(resources.enter_context(tempfile.TemporaryDirectory(prefix="ssd-bringup-")))
        ends = _start_ends(machine, gpus, resources)
        for number, link in enumerate(_links_of(machine, on_cpu=not gpus)):
            if not working >= set(link.gpus):
                link = replace(link, skipped="one of its GPUs could not be measured")
            elif failed:
                link = replace(link, skipped=f"not tried after {failed} failed")
            else:
                announce(f"Link: {link.label}")
                members = [ends[index] for index in link.gpus or ends]
                try:
                    if link.kind == "socket":
                        link = replace(link, **_time_socket(members[0].worker, durations))
                    else:
                        link = replace(link, **_time_ranks(members, folder / str(number), durations))
                except EngineError as error:
                    link, failed = replace(link, error=printable(str(error), 600)), link.label
            measured.append(link)
    return measured


def _links_of(machine: Machine, on_cpu: bool) -> list[LinkFigures]:
    def between(label: str, gpus: Sequence[Gpu]) -> LinkFigures:
        kind = machine.weakest_link(gpus) or "host"
        return LinkFigures(label, kind, tuple(gpu.index for gpu in gpus), any(map(is_in_use, gpus)))

    gpus = machine.gpus
    links = [LinkFigures("Target ↔ draft", "socket")]
    if on_cpu:
        links.append(LinkFigures("Rank ↔ rank", "loopback"))
    links += [between(f"Host ↔ {gpu_label(gpu)}", [gpu]) for gpu in gpus]
    links += [between(f"{gpu_label(a)} ↔ {b.nvml_index}", [a, b]) for a, b in combinations(gpus, 2)]
    if len(gpus) > 2:
        links.append(between(f"All {len(gpus)} GPUs", gpus))
    return links


def _start_ends(machine: Machine, gpus: Sequence[Gpu], resources: ExitStack) -> dict[int, _Endpoint]:
    """Starts a worker for each GPU and returns them by GPU index. With no GPU, starts two on the CPU."""

    def start(role: str, device: str, cores: Sequence[int] = ()) -> _Endpoint:
        environment = {
            "CUDA_VISIBLE_DEVICES": ",".join(gpu.uuid for gpu in gpus),
            "NCCL_SOCKET_IFNAME": os.environ.get("NCCL_SOCKET_IFNAME", "lo"),
        }
        worker = WorkerProcess(WORKER, role, cores, environment)
        resources.callback(worker.kill)
        return _Endpoint(worker, device)

    if gpus:
        return {
            gpu.index: start(f"worker on {gpu_label(gpu)}", replace(gpu, index=place).device)
            for place, gpu in enumerate(gpus)
        }
    cpu = machine.cpu
    pin = cpu.can_pin and cpu.usable_cores == len(cpu.cores) > 1
    cores = [cpu.cores[:1], cpu.cores[1:2]] if pin else [(), ()]
    return {rank: start(f"worker of rank {rank}", "cpu", cores[rank]) for rank in range(2)}


def _time_socket(worker: WorkerProcess, durations: Durations) -> dict[str, Any]:
    def round_trip(payload: bytes) -> float:
        start = time.perf_counter()
        worker.send(ACKNOWLEDGE, payload, timeout=durations.timeout)
        worker.receive(durations.timeout)
        return time.perf_counter() - start

    def typical(size: int) -> float:
        payload = bytes(size)
        times: list[float] = []
        while len(times) < 5 or sum(times) < durations.link_timing:
            times.append(round_trip(payload))
        return statistics.median(times)

    round_trip(b"")  # waits for it to start
    return {"latency": typical(_SMALL_BYTES) / 2, "bandwidth": _LARGE_BYTES / typical(_LARGE_BYTES)}


def _time_ranks(members: Sequence[_Endpoint], store: Path, durations: Durations) -> dict[str, Any]:
    """Times a link on its ranks, and returns rank 0's figures. It polls all: one failure hangs the rest."""
    store.touch()
    for rank, end in enumerate(members):
        job = LinkJob(end.device, rank, len(members), str(store), durations.link_timing, durations.timeout)
        end.worker.send(JOB, encode_json(job), timeout=durations.timeout)
    answers: dict[int, dict[str, Any]] = {}
    deadline = time.monotonic() + durations.timeout
    while waiting := [rank for rank in range(len(members)) if rank not in answers]:
        if time.monotonic() > deadline:
            role = members[waiting[0]].worker.role
            raise EngineError(f"The {role} was silent for {durations.timeout:g} s.")
        for rank in waiting:
            if members[rank].worker.link.readable(0.05):
                answers[rank] = members[rank].worker.receive(durations.timeout).json()
    return answers[0]
