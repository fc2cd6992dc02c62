"""Finds what would make a step behave differently once it is a CUDA graph.

On the `meta` device, a host read or a data-dependent shape raises. On the CPU, tracing the step again at
every replay shows the Python values that the graph would have frozen.
"""

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

from ssd_kernels.triton.launcher import DryLauncher, Launch


class UnsafeStep(AssertionError):
    pass


class _TorchOps(TorchDispatchMode):
    """Lists the torch ops that do work on the device."""

    def __init__(self):
        super().__init__()
        self.ops = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if not op.is_view:
            self.ops.append((str(op), _frozen(args), _frozen(kwargs)))
        return result


def _frozen(arguments):
    """What a graph keeps: scalars by value and tensors by place."""

    def place(value):
        if isinstance(value, Tensor):
            return f"{value.dtype} at {value.data_ptr()}, {tuple(value.shape)} by {value.stride()}"
        return value

    return tree_map(place, arguments)


class CheckingLauncher(DryLauncher):
    """Launches no kernel. It checks each step as it is captured and again at each replay."""

    def __init__(self, device):
        super().__init__()
        self.device = torch.device(device)
        self.captured, self.replayed = [], []
        self._blank = torch.empty(1 << 30, device="meta")

    def workspace(self, name, size, dtype=torch.float32):
        return self._blank[:size]

    def capture(self, step):
        try:
            recorded, first = self._trace(step)
        except RuntimeError as error:
            raise UnsafeStep(f"the step depends on the device's data: {error}") from error
        self.captured.append(step)

        def replay():
            _, now = self._trace(step)
            if now != first:
                changed = next(
                    (pair for pair in zip(first, now, strict=False) if pair[0] != pair[1]), "its length"
                )
                raise UnsafeStep(f"the graph would have frozen a value: {changed}")
            self.replayed.append(step)

        replay.operands = recorded  # so that no new tensor takes an old one's address
        return replay

    def _trace(self, step):
        with _TorchOps() as loose:
            recorded = self.record(step)
        if loose.ops:
            raise UnsafeStep(f"{loose.ops[0][0]} is outside call_torch, so no replay would repeat it")
        with _TorchOps() as trace:
            for work in recorded:
                if isinstance(work, Launch):
                    trace.ops.append((work.kernel.__name__, work.grid, _frozen(work.arguments)))
                else:
                    work()
        return recorded, trace.ops
