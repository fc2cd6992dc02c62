"""Asks the CUDA driver for its order of devices, in a child process so that the caller can still fork."""

import ctypes
import os
import subprocess
import sys
from uuid import UUID


def fastest_first() -> list[str]:
    """Returns the UUIDs of all GPUs in CUDA's default order, or none if it cannot say."""
    environment = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
    command = [sys.executable, "-P", "-m", __name__]
    try:
        uuids = subprocess.check_output(command, env=environment, stderr=subprocess.DEVNULL, timeout=60)
    except (OSError, subprocess.SubprocessError):
        return []
    return uuids.decode().split()


def _print_uuids() -> None:
    driver = ctypes.CDLL("libcuda.so.1")
    count, device, uuid = ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(16)
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        sys.exit(1)
    for index in range(count.value):
        if driver.cuDeviceGet(ctypes.byref(device), index) or driver.cuDeviceGetUuid(uuid, device):
            sys.exit(1)
        print(f"GPU-{UUID(bytes=uuid.raw)}")


if __name__ == "__main__":
    _print_uuids()
