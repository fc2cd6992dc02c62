"""Streams and CUDA graphs: the only part of the back end that needs a GPU to run."""

import gc
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache, partial

import torch
import triton

from ssd_kernels.backend import Step
from ssd_kernels.errors import BackendUnavailable, InvalidTile
from ssd_kernels.triton.fast_paths import offered_paths
from ssd_kernels.triton.launcher import Launcher
from ssd_kernels.triton.programs.language import INTERPRETED
from ssd_kernels.triton.start_check import working_paths

_OLDEST_ARCHITECTURE = 80
_CAPTURE = threading.Lock()  # torch allows one capture at a time in a process


def _check_device(device: torch.device) -> None:
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if device.type != "cuda" or (device.index or 0) >= count:
        raise BackendUnavailable(
            f'The triton back end cannot use "{device}": torch {torch.__version__} sees {count} CUDA '
            "devices. Check the driver, CUDA_VISIBLE_DEVICES and that torch is a CUDA build, or use the cpu "
            "back end."
        )
    if INTERPRETED:
        raise BackendUnavailable("TRITON_INTERPRET is set, so kernels would not run on the GPU. Unset it.")


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Pauses garbage collection: freeing an old graph or event would spoil a capture in progress."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


class _Graph:
    def __init__(self, graph: torch.cuda.CUDAGraph, recorded: list[Step], launcher: Launcher) -> None:
        self.graph = graph
        self._operands = recorded  # the graph holds only their addresses
        self._launcher = launcher

    def __call__(self) -> None:
        self._launcher.execute(self.graph.replay)


class CudaLauncher(Launcher):
    """Launches on the calling thread's current stream, so work stays in order with that thread's copies.

    On a claimed thread that is the launcher's own stream. No other thread's device or stream is left changed.
    """

    def __init__(self, device: torch.device, fast_paths: Sequence[str] = ()) -> None:
        _check_device(device)
        super().__init__(torch.device("cuda", device.index or 0), fast_paths)
        major, minor = torch.cuda.get_device_capability(self.device)
        self.architecture = 10 * major + minor
        if self.architecture < _OLDEST_ARCHITECTURE:
            raise BackendUnavailable(
                f"{self.device} has compute capability {major}.{minor}, and the triton back end needs 8.0. "
                "Use an Ampere or newer GPU, or the cpu back end."
            )
        try:
            with torch.cuda.device(self.device):
                triton.runtime.driver.active.get_current_target()
        except Exception as error:
            raise BackendUnavailable(
                f"Triton cannot start on {self.device} ({error}). It builds a small launcher on first use: "
                "install a C compiler and Python's development headers."
            ) from error
        self._stream = torch.cuda.Stream(self.device)
        # Destroying any graph frees the cuBLAS workspace of its capture stream, which other graphs still
        # address. Nothing else runs on this one, so its workspace lies in the graphs' pool and stays theirs.
        # The priority only takes it from another of torch's stream pools than the one above.
        self._capture_stream = torch.cuda.Stream(self.device, priority=-1)
        self._graphs: weakref.WeakSet[_Graph] = weakref.WeakSet()

    def claim_thread(self) -> None:
        torch.cuda.set_device(self.device)
        self.synchronize()
        torch.cuda.set_stream(self._stream)

    def execute(self, work: Step) -> None:
        try:
            with torch.cuda.device(self.device):
                work()
        except triton.runtime.errors.OutOfResources as error:
            raise InvalidTile(f"A tile does not fit {self.device}: {error}") from error

    def synchronize(self) -> None:
        # Waiting for the whole device would break a capture on another thread.
        torch.cuda.current_stream(self.device).synchronize()
        self._stream.synchronize()

    def capture(self, step: Step) -> Step:
        self.synchronize()
        with torch.cuda.device(self.device), torch.cuda.stream(self._stream):
            recorded = self.record(step)
            # Compiling, loading, and cuBLAS's and NCCL's first call cannot happen inside a capture.
            for work in recorded:
                self.execute(work)
            self.synchronize()
            with _CAPTURE, _collector_paused(), torch.cuda.stream(self._capture_stream):
                graph = _Graph(self._captured(recorded), recorded, self)
        self._graphs.add(graph)
        return graph

    def _captured(self, recorded: list[Step]) -> torch.cuda.CUDAGraph:
        # A pool dies with its last graph and its handle must not be used again, so borrow a live graph's.
        sibling = next(iter(self._graphs), None)
        pool = torch.cuda.graph_pool_handle() if sibling is None else sibling.graph.pool()
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(pool=pool, capture_error_mode="thread_local")
        try:
            for work in recorded:
                self.execute(work)
        except BaseException:
            with suppress(RuntimeError):  # the stream must leave capture mode, and the first error says why
                graph.capture_end()
            raise
        graph.capture_end()
        return graph

    def close(self) -> None:
        """Resets the graphs and frees workspaces. NCCL cannot shut down while a graph holds a collective."""
        with suppress(RuntimeError):  # after a device fault every call fails, and closing must not
            self.synchronize()
        for captured in list(self._graphs):
            captured.graph.reset()
        self._graphs.clear()
        super().close()


def open_launcher(device: torch.device, fast_paths: bool) -> CudaLauncher:
    """Returns a launcher for a GPU that has passed its check, with the fast paths that passed theirs."""
    launcher = CudaLauncher(device)
    offered = offered_paths(launcher.architecture or 0) if fast_paths else ()
    launcher.fast_paths = _checked_once(launcher.device, offered)
    return launcher


@cache
def _checked_once(device: torch.device, offered: tuple[str, ...]) -> tuple[str, ...]:
    return working_paths(partial(CudaLauncher, device), offered)
