"""A block of GPU memory that other processes can map, through the CUDA driver's own interface.

torch's allocator cannot give it: a handle covers a whole allocation, and expandable segments have none.
"""

import ctypes
import math
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_ubyte, c_uint, c_uint64, c_void_p
from types import SimpleNamespace

import torch
from torch import Tensor

_LIBRARY = "libcuda.so.1"
_LAZY_PEER_ACCESS = 1
_GRAIN = 2 << 20  # a smaller allocation shares its pages, and so its handle, with others


class _Handle(ctypes.Structure):
    _fields_ = [("reserved", c_ubyte * 64)]


# cuda.h maps several names to a `_v2` symbol. The plain ones are older, and some take 32-bit addresses.
_SIGNATURES: dict[str, list[type]] = {
    "cuGetErrorName": [c_int, POINTER(c_char_p)],
    "cuDeviceGet": [POINTER(c_int), c_int],
    "cuDeviceCanAccessPeer": [POINTER(c_int), c_int, c_int],
    "cuDevicePrimaryCtxRetain": [POINTER(c_void_p), c_int],
    "cuDevicePrimaryCtxRelease_v2": [c_int],
    "cuCtxPushCurrent_v2": [c_void_p],
    "cuCtxPopCurrent_v2": [POINTER(c_void_p)],
    "cuMemAlloc_v2": [POINTER(c_uint64), c_size_t],
    "cuMemFree_v2": [c_uint64],
    "cuIpcGetMemHandle": [POINTER(_Handle), c_uint64],
    "cuIpcOpenMemHandle_v2": [POINTER(c_uint64), _Handle, c_uint],
    "cuIpcCloseMemHandle": [c_uint64],
}


class CudaBlock:
    """A `Block` on a GPU that torch has opened. The ranks of one machine number their GPUs alike."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._driver = device, ctypes.CDLL(_LIBRARY)
        for name, arguments in _SIGNATURES.items():
            getattr(self._driver, name).argtypes = arguments
        self._address = c_uint64()
        self._mapped: list[int] = []

    def allocate(self, nbytes: int) -> tuple[Tensor, str]:
        handle = _Handle()
        with self._context():
            self._call("cuMemAlloc_v2", byref(self._address), math.ceil(nbytes / _GRAIN) * _GRAIN)
            self._call("cuIpcGetMemHandle", byref(handle), self._address)
        memory = _as_tensor(self._address.value, nbytes, self._device)
        return memory.zero_(), f"{self._device.index}:{bytes(handle).hex()}"

    def map(self, handle: str) -> int:
        index, _, digits = handle.partition(":")
        reachable, address = c_int(), c_uint64()
        pair = self._gpu(self._device.index), self._gpu(int(index))
        self._call("cuDeviceCanAccessPeer", byref(reachable), *pair)
        if not reachable.value:
            raise RuntimeError(f"{self._device} has no peer access to cuda:{index}")
        with self._context():
            theirs = _Handle.from_buffer_copy(bytes.fromhex(digits))
            self._call("cuIpcOpenMemHandle_v2", byref(address), theirs, _LAZY_PEER_ACCESS)
        self._mapped.append(address.value)
        return address.value

    def unmap(self) -> None:
        with self._context():
            while self._mapped:
                self._call("cuIpcCloseMemHandle", self._mapped.pop())

    def free(self) -> None:
        address, self._address = self._address, c_uint64()
        if address.value:
            with self._context():
                self._call("cuMemFree_v2", address)

    @contextmanager
    def _context(self) -> Iterator[None]:
        """Makes the GPU's primary context current, which is torch's, and then restores the thread's own."""
        gpu, context = self._gpu(self._device.index), c_void_p()
        self._call("cuDevicePrimaryCtxRetain", byref(context), gpu)
        try:
            self._call("cuCtxPushCurrent_v2", context)
            try:
                yield
            finally:
                self._driver.cuCtxPopCurrent_v2(byref(context))
        finally:
            self._driver.cuDevicePrimaryCtxRelease_v2(gpu)

    def _gpu(self, index: int) -> int:
        gpu = c_int()
        self._call("cuDeviceGet", byref(gpu), index)
        return gpu.value

    def _call(self, name: str, *arguments: object) -> None:
        if status := getattr(self._driver, name)(*arguments):
            error = c_char_p()
            self._driver.cuGetErrorName(status, byref(error))
            raise RuntimeError(f"{name} gave {error.value.decode() if error.value else status}")


def _as_tensor(address: int, nbytes: int, device: torch.device) -> Tensor:
    interface = {"shape": (nbytes,), "typestr": "|u1", "data": (address, False), "version": 2}
    tensor = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=device)
    if tensor.data_ptr() != address:
        raise RuntimeError("torch copied the shared block")
    return tensor
