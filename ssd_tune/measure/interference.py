"""Notices other processes on the devices that are being timed."""

import time
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress

import psutil

from ssd_runtime.hardware.machine import Gpu
from ssd_runtime.hardware.nvml import other_processes
from ssd_runtime.placement import Binding

_FOREIGN_SHARE = 0.15
_FOREIGN_SECONDS = 0.08  # the kernel counts in ticks of 10 ms, so less than this may be rounding


class InterferenceMonitor:
    """Watches the devices from its creation on. This process and all its descendants count as ours."""

    def __init__(
        self, binding: Binding, gpus: Sequence[Gpu] = (), engines: int | Mapping[Gpu, int] = 1
    ) -> None:
        """Takes the first reading of other processes' CPU time. `engines` counts ours on each GPU."""
        devices = [device for device in (*binding.ranks, binding.draft) if device and device.name == "cpu"]
        self._cores = {core for device in devices for core in device.cores}
        self._pinned = all(device.pin for device in devices)
        self._engines = {gpu: engines if isinstance(engines, int) else engines[gpu] for gpu in gpus}
        self._ours = [psutil.Process(), *psutil.Process().children(recursive=True)]
        self._start, self._before = time.monotonic(), self._foreign_seconds()

    def disturbance(self) -> str | None:
        for index, pids in other_processes(self._engines, self._owners()).items():
            return f"another process was computing on GPU {index} (pids {', '.join(map(str, pids))})"
        seconds, foreign = time.monotonic() - self._start, self._foreign_seconds() - self._before
        if not self._pinned:  # the scheduler gives others the cores that we leave free
            foreign -= seconds * max(0, (psutil.cpu_count() or 0) - len(self._cores))
        available = seconds * len(self._cores)
        if self._cores and foreign > max(_FOREIGN_SECONDS, _FOREIGN_SHARE * available):
            return f"other processes took {min(1, foreign / available):.0%} of the cores' time"
        return None

    def _owners(self) -> dict[int, int]:
        """Returns the pid for each of our pids and thread ids."""
        owners = {process.pid: process.pid for process in self._ours}
        for process in self._ours if self._engines else ():
            with suppress(psutil.Error):
                owners |= {thread.id: process.pid for thread in process.threads()}
        return owners

    def _foreign_seconds(self) -> float:
        own = 0.0
        for process in self._ours:
            with suppress(psutil.Error):
                own += sum(process.cpu_times()[:2])
        return _busy_seconds(self._cores if self._pinned else None) - own


def _busy_seconds(cores: Collection[int] | None) -> float:
    kinds = ("user", "nice", "system", "steal")
    return sum(
        float(getattr(times, kind, 0.0))
        for core, times in enumerate(psutil.cpu_times(percpu=True))
        for kind in kinds
        if cores is None or core in cores
    )
