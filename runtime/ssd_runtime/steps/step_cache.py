"""Keeps captured steps, so that going back to an earlier policy or tile table captures nothing."""

import gc
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Protocol, TypeVar, cast

from ssd_kernels.backend import Backend
from ssd_runtime.steps.inputs import StepInputs
from ssd_runtime.steps.sizes import SPARE_STEP_BYTES

_OPS_PER_LAYER = 8


class CapturedStep(Protocol):
    inputs: StepInputs


S = TypeVar("S", bound=CapturedStep)


class StepCache:
    """Holds the steps in use, and the latest others up to SPARE_STEP_BYTES.

    What it holds depends only on the calls made, so ranks that make the same calls capture the same steps.
    """

    def __init__(self, backend: Backend, layers: int) -> None:
        self._backend = backend
        self._pass_bytes = layers * _OPS_PER_LAYER * backend.captured_op_bytes
        self._steps: dict[Hashable, tuple[CapturedStep, int]] = {}  # with their bytes, the oldest first
        self._in_use: set[Hashable] = set()

    @contextmanager
    def selecting(self) -> Iterator[None]:
        """Makes the steps that `get` returns in this block the ones in use, then drops the excess."""
        self._in_use = set()
        yield
        spare = [key for key in self._steps if key not in self._in_use]
        excess = sum(self._steps[key][1] for key in spare) - SPARE_STEP_BYTES
        for key in spare:
            if excess <= 0:
                break
            self._backend.synchronize()
            excess -= self._steps.pop(key)[1]

    def get(self, key: Hashable, passes: int, capture: Callable[[], S]) -> S:
        """Returns the step of this key, captured now if need be. It runs the model `passes` times."""
        entry = self._steps.pop(key, None)
        if entry is None:
            step = capture()
            entry = step, passes * self._pass_bytes + step.inputs.nbytes
        self._steps[key] = entry
        self._in_use.add(key)
        return cast(S, entry[0])

    def clear(self) -> None:
        """Drops every step, so that the buffers which they hold are freed before larger ones are made."""
        if self._steps:
            self._backend.synchronize()
            self._steps.clear()
            gc.collect()  # a step can be in a reference cycle
