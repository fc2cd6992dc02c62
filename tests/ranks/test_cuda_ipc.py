"""Our calls into the CUDA driver, against a stand-in that is built from the real header."""

import ctypes
import subprocess
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from ssd_runtime.ranks import cuda_ipc


@pytest.fixture
def driver(system_program, tmp_path, monkeypatch):
    """Returns a function that reads the stand-in's counters."""
    if (triton := find_spec("triton")) is None:
        pytest.skip("needs Triton's cuda.h")
    headers, library = Path(triton.origin).parent / "backends/nvidia/include", tmp_path / "stand_in.so"
    source = Path(__file__).with_name("stand_in_cuda.c")
    flags = ["-shared", "-fPIC", "-Werror=missing-prototypes", f"-I{headers}"]
    subprocess.run([system_program("cc"), *flags, source, "-o", library], check=True)

    def as_tensor(block, device):
        interface = block.__cuda_array_interface__  # it has the layout of NumPy's
        return torch.from_numpy(np.asarray(SimpleNamespace(__array_interface__=interface)))

    monkeypatch.setattr(cuda_ipc, "_LIBRARY", str(library))
    monkeypatch.setattr(torch, "as_tensor", as_tensor)
    return lambda *names: [ctypes.c_int.in_dll(ctypes.CDLL(str(library)), name).value for name in names]


def block_on(index):
    return cuda_ipc.CudaBlock(torch.device("cuda", index))


def test_a_block_is_shared_and_released(driver):
    owner, reader = block_on(1), block_on(0)
    memory, handle = owner.allocate(1000)
    assert memory.nbytes == 1000 and not memory.any()
    assert driver("allocated", "allocated_on", "allocated_bytes") == [1, 1, 2 << 20]
    assert reader.map(handle) == memory.data_ptr() > 1 << 32
    assert driver("mapped") == [1]
    for _ in range(2):
        reader.unmap()
        owner.free()
        assert driver("allocated", "mapped", "pushed", "retained") == [0] * 4


def test_a_failure_names_its_cause_and_holds_nothing(driver):
    owner = block_on(0)
    with pytest.raises(RuntimeError, match="cuMemAlloc_v2 gave CUDA_ERROR_OUT_OF_MEMORY"):
        owner.allocate(1 << 32)
    with pytest.raises(RuntimeError, match="cuda:2 has no peer access to cuda:0"):
        block_on(2).map(owner.allocate(8)[1])
    with pytest.raises(RuntimeError, match="cuDeviceGet gave 101"):
        block_on(3).allocate(8)
    owner.free()
    assert driver("allocated", "mapped", "pushed", "retained") == [0] * 4
