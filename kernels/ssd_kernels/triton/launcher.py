"""The launchers that start or record kernels, and the workspaces that kernels share."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ssd_kernels.backend import Step
from ssd_kernels.errors import BackendUnavailable
from ssd_kernels.triton.fast_paths import assembler_for, launch_options, offered_paths
from ssd_kernels.triton.programs.language import INTERPRETED


@dataclass(frozen=True)
class Launch:
    kernel: Any
    grid: tuple[int, ...]
    arguments: Mapping[str, Any]
    """The kernel's arguments, and compiler options such as `num_warps`."""

    def __call__(self) -> None:
        with assembler_for(self.arguments):
            self.kernel[self.grid](**self.arguments)


class Launcher(ABC):
    """Runs work in order on one device. One thread uses it at a time."""

    architecture: int | None = None
    """The compute capability, such as 90; None where nothing is compiled."""

    def __init__(self, device: torch.device, fast_paths: Sequence[str] = ()) -> None:
        self.device, self.fast_paths = device, tuple(fast_paths)
        self._workspaces: dict[tuple[str, torch.dtype], Tensor] = {}
        self._recorded: list[Step] | None = None

    @abstractmethod
    def execute(self, work: Step) -> None: ...

    @abstractmethod
    def capture(self, step: Step) -> Step: ...

    def claim_thread(self) -> None:  # noqa: B027
        """Ties the calling thread to the device. By default there is nothing to do."""

    def synchronize(self) -> None:  # noqa: B027
        """Waits until queued work has ended. By default none is queued."""

    def close(self) -> None:
        self._workspaces.clear()

    def submit(self, work: Step) -> None:
        if self._recorded is None:
            self.execute(work)
        else:
            self._recorded.append(work)

    def launch(self, kernel: Any, grid: tuple[int, ...], /, **arguments: Any) -> None:
        # Left free to fuse a multiply with an add, the compiler could round two tiles differently.
        arguments |= {"enable_fp_fusion": False, **launch_options(self.fast_paths)}
        self.submit(Launch(kernel, grid, arguments))

    def record(self, step: Step) -> list[Step]:
        """Returns the work that `step` submits, without running it. It keeps every operand alive."""
        outer, self._recorded = self._recorded, []
        try:
            step()
            return self._recorded
        finally:
            self._recorded = outer

    def workspace(self, name: str, size: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """Returns a buffer of at least `size` elements, zero when new. Ops that give one name share it."""
        held = self._workspaces.get((name, dtype))
        if held is None or len(held) < size:
            # Captured steps keep the buffer that they know; doubling bounds the sum of those.
            size = max(size, 0 if held is None else 2 * len(held))
            held = self._workspaces[name, dtype] = torch.zeros(size, dtype=dtype, device=self.device)
        return held


class InterpreterLauncher(Launcher):
    """Triton's interpreter. A captured step replays its launches with frozen arguments, as a graph does."""

    _interpreter = threading.RLock()  # it keeps the running program's index in a global

    def __init__(self) -> None:
        if not INTERPRETED:
            raise BackendUnavailable(
                "Without a GPU the triton back end runs only in Triton's interpreter, which is slow. "
                "Start Python with TRITON_INTERPRET=1, or use the cpu back end."
            )
        super().__init__(torch.device("cpu"))

    def execute(self, work: Step) -> None:
        with self._interpreter, np.errstate(all="ignore"):  # kernels rely on log(0) and on wrapping integers
            work()

    def capture(self, step: Step) -> Step:
        recorded = self.record(step)

        def replay() -> None:
            for work in recorded:
                self.submit(work)

        return replay


class DryLauncher(Launcher):
    """Runs nothing. With tensors on the `meta` device, `record` lists a step's launches at any size."""

    def __init__(self, architecture: int | None = None, fast_paths: Sequence[str] | None = None) -> None:
        """By default the launches are those of such a GPU under this machine's driver, if its checks pass."""
        paths = offered_paths(architecture or 0) if fast_paths is None else fast_paths
        super().__init__(torch.device("meta"), paths)
        self.architecture = architecture

    def execute(self, work: Step) -> None:
        pass

    def capture(self, step: Step) -> Step:
        return step
