"""How the cpu back end runs its ops: at once, or recorded and replayed."""

import ctypes
import math
import threading
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from ssd_kernels.backend import Backend, Step
from ssd_kernels.cpu.builds import linear_build
from ssd_kernels.cpu.compiler import load_library
from ssd_kernels.cpu.memory import HUGE_PAGE, HugePages, small_page_zeros
from ssd_kernels.cpu.pool import Op, Pool, Program, check_struct_size, struct_size
from ssd_kernels.numerics import Numerics, WeightFormat
from ssd_kernels.processor import InstructionSet
from ssd_kernels.settings import SETTINGS_WIDTH


class _Recording(threading.local):
    parts: list[Program | Step] | None = None


class CpuRunner(Backend):
    def __init__(
        self,
        numerics: Numerics,
        instructions: InstructionSet,
        library: ctypes.CDLL,
        cores: Sequence[int],
        pin: bool,
        cache_dir: Path | None,
    ) -> None:
        self.numerics = numerics
        self.device = torch.device("cpu")
        self.instructions = instructions
        self._cache_dir = cache_dir
        self._library = library
        check_struct_size("settings", 4 * SETTINGS_WIDTH, struct_size(self._library, "settings"))
        self._ops: dict[str | tuple[str, str], Op] = {}
        self._valid_tiles: set[object] = set()
        self.pool = Pool(self._library, cores, pin)
        self._memory = HugePages()
        self._recording = _Recording()

    def claim_thread(self) -> None:
        self.pool.pin_caller()

    def capture(self, step: Step) -> Step:
        outer = self._recording.parts
        parts: list[Program | Step] = []
        self._recording.parts = parts
        try:
            step()
        finally:
            self._recording.parts = outer
        steps = [partial(self.pool.replay, part) if isinstance(part, Program) else part for part in parts]

        def replay() -> None:
            for each in steps:
                each()

        return replay

    def call_torch(self, step: Step) -> None:
        if self._recording.parts is None:
            step()
        else:
            self._recording.parts.append(step)

    def close(self) -> None:
        self.pool.stop()
        self._memory.release()

    def zeros(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        small = math.prod(shape) * dtype.itemsize < HUGE_PAGE // 8
        return super().zeros(shape, dtype) if small else self._memory.zeros(shape, dtype)

    def lazy_zeros(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Allocates on small pages: on huge ones, a first token would commit 2 MiB per head per layer."""
        return small_page_zeros(shape, dtype)

    def read_only(self, data: Tensor, streams: int, prefetch: int) -> None:
        """Reads `data` (whole MiB) with 1, 2, 4, 8 or 16 streams on each thread, to measure bandwidth."""
        self._call(self._op("read_only"), data, data.data_ptr(), data.nbytes, streams, prefetch)

    def multiply_only(self, format: WeightFormat, products: int) -> None:
        """Runs the multiply instruction of `linear` on registers alone, to measure its peak rate."""
        tasks = 16 * self.pool.threads
        self._call(self._linear_op("multiply_only", format), None, tasks, products // tasks)

    def _op(self, name: str) -> Op:
        if name not in self._ops:
            self._ops[name] = Op.find(self._library, name)
        return self._ops[name]

    def _linear_op(self, name: str, format: WeightFormat) -> Op:
        if (name, format) not in self._ops:
            build = linear_build(self.instructions, format, self.numerics.activations)
            self._ops[name, format] = Op.find(load_library(*build, self._cache_dir), name)
        return self._ops[name, format]

    def _call(self, op: Op, operands: object, *arguments: int) -> None:
        parts = self._recording.parts
        if parts is None:
            self._call_now(op, *arguments)
            return
        program = parts[-1] if parts else None
        if not isinstance(program, Program):
            program = Program()
            parts.append(program)
        program.add(op, operands, arguments)

    def _call_now(self, op: Op, *arguments: int) -> None:
        program = Program()
        program.add(op, None, arguments)
        self.pool.replay(program)
