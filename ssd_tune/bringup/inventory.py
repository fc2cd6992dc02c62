"""What the probe of the machine leaves out: software, the driver's state, and each GPU's health."""

import platform
import shutil
from importlib import metadata
from pathlib import Path

import psutil
import pynvml

from ssd_kernels.system import read_system_file
from ssd_runtime.hardware.machine import Cpu, Gpu
from ssd_runtime.hardware.nvml import ask, session
from ssd_tune.bringup.facts import Driver, GpuHealth, RemappedRows

PCI_DEVICES = Path("/sys/bus/pci/devices")
_NVIDIA, _DISPLAY_CLASS = "0x10de", "0x03"
_PACKAGES = ("ssd-tune", "torch", "triton", "transformers", "optuna", "nvidia-ml-py")


def installed_software() -> dict[str, str | None]:
    versions: dict[str, str | None] = {"System": platform.platform(), "Python": platform.python_version()}
    for name in _PACKAGES:
        versions[name] = next((each.version for each in metadata.distributions(name=name)), None)
    return versions


def shared_memory_size() -> int | None:
    try:
        return shutil.disk_usage("/dev/shm").total
    except OSError:
        return None


def cpu_busy_share(cpu: Cpu) -> float | None:
    shares = psutil.cpu_percent(0.5, percpu=True)
    ours = [shares[core] for core in cpu.cores if core < len(shares)]
    # Under a quota, the host's other cores are rightly busy with other containers.
    return sum(sorted(ours)[: cpu.usable_cores]) / cpu.usable_cores / 100 if ours else None


def read_driver() -> Driver:
    on_bus = _gpus_on_bus()
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        if error.value == pynvml.NVML_ERROR_LIBRARY_NOT_FOUND:
            return Driver("absent", on_bus=on_bus)
        loaded = error.value != pynvml.NVML_ERROR_DRIVER_NOT_LOADED
        return Driver("broken" if loaded else "not_loaded", str(error), on_bus=on_bus)
    try:
        boards = ask(pynvml.nvmlDeviceGetCount) or 0
        version = ask(pynvml.nvmlSystemGetCudaDriverVersion)
        cuda = None if version is None else f"{version // 1000}.{version % 1000 // 10}"
        return Driver("ready", None, cuda, boards, tuple(filter(_is_lost, range(boards))), on_bus)
    finally:
        ask(pynvml.nvmlShutdown)


def _gpus_on_bus() -> int | None:
    devices = list(PCI_DEVICES.glob("*"))
    ours = [device for device in devices if read_system_file(device / "vendor") == _NVIDIA]
    gpus = [device for device in ours if read_system_file(device / "class").startswith(_DISPLAY_CLASS)]
    return len(gpus) if devices else None


def _is_lost(index: int) -> bool:
    try:
        pynvml.nvmlDeviceGetUUID(pynvml.nvmlDeviceGetHandleByIndex(index))
    except pynvml.NVMLError as error:
        return bool(error.value != pynvml.NVML_ERROR_NO_PERMISSION)  # a scheduler gave it to another job
    return False


def board_handle(gpu: Gpu) -> object:
    """Returns NVML's handle of the whole board, also for a MIG instance. Needs an NVML session."""
    return ask(pynvml.nvmlDeviceGetHandleByIndex, gpu.nvml_index)


def read_health(gpu: Gpu) -> GpuHealth:
    with session() as problem:
        return GpuHealth() if problem else _health(board_handle(gpu))


def _health(handle: object) -> GpuHealth:
    def watts(milliwatts: int | None) -> float | None:
        return None if milliwatts is None else milliwatts / 1000

    def ecc_errors(kind: int, counter: int = pynvml.NVML_VOLATILE_ECC) -> int | None:
        count: int | None = ask(pynvml.nvmlDeviceGetTotalEccErrors, handle, kind, counter)
        return count

    pci = ask(pynvml.nvmlDeviceGetPciInfo, handle)
    ecc_modes = ask(pynvml.nvmlDeviceGetEccMode, handle)  # current, pending
    rows = ask(pynvml.nvmlDeviceGetRemappedRows, handle)  # correctable, uncorrectable, pending, failed
    # The constant bounds every architecture; a GPU refuses the numbers past its own links.
    links = [ask(pynvml.nvmlDeviceGetNvLinkState, handle, n) for n in range(pynvml.NVML_NVLINK_MAX_LINKS)]
    return GpuHealth(
        bus=None if pci is None else pci.busId,
        vbios=ask(pynvml.nvmlDeviceGetVbiosVersion, handle),
        power_limit_watts=watts(ask(pynvml.nvmlDeviceGetEnforcedPowerLimit, handle)),
        default_power_limit_watts=watts(ask(pynvml.nvmlDeviceGetPowerManagementDefaultLimit, handle)),
        ecc_enabled=None if ecc_modes is None else ecc_modes[0] == pynvml.NVML_FEATURE_ENABLED,
        ecc_corrected=ecc_errors(pynvml.NVML_MEMORY_ERROR_TYPE_CORRECTED),
        ecc_uncorrected=ecc_errors(pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED),
        ecc_uncorrected_ever=ecc_errors(pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, pynvml.NVML_AGGREGATE_ECC),
        remapped_rows=None if rows is None else RemappedRows(rows[0], rows[1], bool(rows[2]), bool(rows[3])),
        nvlinks_up=None if set(links) == {None} else links.count(pynvml.NVML_FEATURE_ENABLED),
        nvlinks_down=tuple(n for n, state in enumerate(links) if state == pynvml.NVML_FEATURE_DISABLED),
    )
