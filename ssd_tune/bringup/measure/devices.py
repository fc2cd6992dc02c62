"""Measures every device: sets of cores one after another, then all GPUs at once, as they would serve."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

from ssd_kernels.numerics import WeightFormat
from ssd_runtime.errors import EngineError
from ssd_runtime.hardware.binding import assign
from ssd_runtime.hardware.machine import GIB, Gpu, Machine
from ssd_runtime.placement import Device, Placement
from ssd_runtime.wording import counted
from ssd_runtime.workers.messages import encode_json, from_json, to_json
from ssd_runtime.workers.process import WorkerProcess
from ssd_runtime.workers.threads import in_thread, result_within
from ssd_tune.bringup.facts import DeviceFigures, SensorReadings, gpu_label, is_in_use
from ssd_tune.bringup.measure import protocol, sensors
from ssd_tune.bringup.measure.protocol import DeviceJob, Durations
from ssd_tune.plan.sheets import gpu_sheet
from ssd_tune.wording import memory, printable

WORKER = "ssd_tune.bringup.measure.device_worker"
LEAST_GPU_MEMORY = 4 * GIB
SAMPLE_SECONDS = 0.2

Announce = Callable[[str], None]
Formats = tuple[WeightFormat, ...]


def measure_cpu(
    machine: Machine, disturbed: bool, durations: Durations, announce: Announce, formats: Formats = ()
) -> list[DeviceFigures]:
    """Measures all cores together, then one core and each NUMA node where those are different sets."""
    cpu = machine.cpu
    whole = assign(Placement(target_cores=cpu.fast_cores), machine).binding.ranks[0]
    sets = {"CPU": whole.cores}
    if len(whole.cores) > 1:
        sets["One core"] = whole.cores[:1]
    if whole.pin and len(cpu.numa_nodes) > 1:
        for number, node in enumerate(cpu.numa_nodes):
            sets[f"NUMA node {number}"] = tuple(core for core in whole.cores if core in node)
    measured = []
    for label, cores in sets.items():
        first = label == "CPU"
        load = durations.cpu_load if first else durations.timing
        device, most_bytes = replace(whole, cores=cores), machine.memory.available // 3
        job = DeviceJob(device, durations.timing, load, most_bytes, check_kernels=first, formats=formats)
        kind = f"{counted(len(cores), 'core')} of {cpu.name}"
        start = DeviceFigures(label, kind, cores=len(cores), disturbed=disturbed)
        worker = WorkerProcess(WORKER, "worker", device.pinned_cores)
        try:
            watch = partial(sensors.watch_cores, cores) if first else None
            measured.append(_collect(worker, job, start, watch, durations, announce))
        finally:
            worker.kill()
    return measured


def measure_gpus(
    machine: Machine, selftest: bool, durations: Durations, announce: Announce, formats: Formats = ()
) -> list[DeviceFigures]:
    measured, running = [], []
    with ExitStack() as workers:
        for gpu in machine.gpus:
            start, room = _unmeasured(gpu), machine.room(gpu)
            if room < LEAST_GPU_MEMORY:
                measured.append(replace(start, skipped=f"only {memory(room)} of its memory is free"))
                continue
            # It sees this GPU alone, so a faulty one cannot keep CUDA from starting on the others.
            worker = WorkerProcess(WORKER, "worker", environment={"CUDA_VISIBLE_DEVICES": gpu.uuid})
            workers.callback(worker.kill)
            device = Device(replace(gpu, index=0).device)
            job = DeviceJob(device, durations.timing, durations.gpu_load, room // 2, True, selftest, formats)
            watch = partial(sensors.watch_gpu, gpu)
            running.append(in_thread(partial(_collect, worker, job, start, watch, durations, announce)))
        measured += [each.result() for each in running]
    return sorted(measured, key=lambda figures: figures.gpu or 0)


def _unmeasured(gpu: Gpu) -> DeviceFigures:
    sheet = gpu_sheet(gpu.name)
    if gpu.mig and "MIG" not in gpu.name:  # its share of the board is unknown
        sheet = None
    return DeviceFigures(
        gpu_label(gpu),
        gpu.name,
        gpu.index,
        disturbed=is_in_use(gpu),
        specified_bandwidth=sheet.bandwidth if sheet else None,
        specified_flops=sheet.flops if sheet else None,
    )


def _collect(
    worker: WorkerProcess,
    job: DeviceJob,
    start: DeviceFigures,
    watch: Callable[[sensors.Wait], SensorReadings] | None,
    durations: Durations,
    announce: Announce,
) -> DeviceFigures:
    """Sends the worker its job, and gathers its figures until it ends, fails or times out."""
    figures, stage = to_json(start), "starting"
    sampling: Future[SensorReadings | None] | None = None
    load_ended = threading.Event()
    try:
        worker.send(protocol.JOB, encode_json(job), timeout=durations.timeout)
        while True:
            testing = job.selftest and figures["row_seconds"]
            message = worker.receive(durations.selftest_timeout if testing else durations.timeout)
            if message.kind == protocol.DONE:
                break
            if message.kind == protocol.STAGE:
                stage = message.json()
                announce(f"{start.label}: {stage}")
            elif message.kind == protocol.FIGURES:
                figures |= message.json()
            elif message.kind == protocol.LOAD_ON and watch:
                sampling = in_thread(partial(watch, lambda: not load_ended.wait(SAMPLE_SECONDS)))
            elif message.kind == protocol.LOAD_OFF:
                load_ended.set()
    except EngineError as error:
        figures["error"] = printable(f"While {stage}: {error}", 600)
    finally:
        load_ended.set()
    load = result_within(sampling, durations.timeout, None) if sampling else None
    return replace(from_json(DeviceFigures, figures), load=load)
