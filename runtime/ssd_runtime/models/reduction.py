"""Adds the ranks' partial sums to the residual stream, and normalises it."""

import math
from typing import Protocol

import torch
from torch import Tensor

from ssd_kernels.backend import Backend
from ssd_kernels.peers import PeerBuffers
from ssd_runtime.models.reduce_methods import Method

EMBEDDING, ATTENTION, MLP = range(3)
"""The slots that partial sums are written to. Two reductions in a row never use the same one."""


class TensorParallel(Protocol):
    """The collectives that join the shards of a model. They are called inside captured steps."""

    rank: int
    size: int

    def all_gather(self, parts: Tensor, part: Tensor) -> None:
        """Sets parts[r] to rank r's `part`. Both are contiguous."""

    def all_to_all(self, received: Tensor, sent: Tensor) -> None:
        """Sets received[r] to rank r's sent[self.rank]. Both are contiguous."""

    def all_reduce(self, part: Tensor) -> None:
        """Sums `part` over the ranks, in place and in any order."""


class Reduction:
    """The residual stream of a pass on one rank. Each subclass joins several ranks by one method."""

    def __init__(self, buffers: "ReductionBuffers", rows: int) -> None:
        self._buffers, self._ops, self._rows = buffers, buffers.backend, rows
        self.residual = buffers.residual[:rows]
        self.normed = buffers.normed[:rows]

    def part(self, slot: int) -> Tensor:
        """Returns where this rank writes its partial sums, fp32 [rows, hidden]."""
        return self._buffers.part[: self._rows]

    def add_norm(self, slot: int, weight: Tensor, eps: float, post_norm: Tensor | None = None) -> None:
        """Adds every rank's part to the residual, and sets `normed`. The embedding starts a new residual."""
        self._ops.add_rms_norm(
            self._parts(),
            self.residual,
            weight,
            eps,
            self.normed,
            first=slot == EMBEDDING,
            post_norm=post_norm,
        )

    def _parts(self) -> Tensor:
        return self._buffers.part[None, : self._rows]


class _Gather(Reduction):
    def _parts(self) -> Tensor:
        return self._buffers.gather(self._buffers.part[: self._rows])


class _AllReduce(Reduction):
    def _parts(self) -> Tensor:
        group, own = self._buffers.group, super()._parts()
        self._ops.call_torch(lambda: group.all_reduce(own))
        return own


class _Slices(Reduction):
    """Each rank adds one slice of the rows, and keeps only its residual. The last may hold padding."""

    def __init__(self, buffers: "ReductionBuffers", rows: int) -> None:
        super().__init__(buffers, rows)
        self.residual = buffers.residual[: math.ceil(rows / buffers.group.size)]

    def add_norm(self, slot: int, weight: Tensor, eps: float, post_norm: Tensor | None = None) -> None:
        buffers, group, share = self._buffers, self._buffers.group, len(self.residual)
        sent, normed = buffers.part[: group.size * share], buffers.normed[: group.size * share]
        parts, own = buffers.received(self.residual), buffers.normed_slice[:share]
        self._ops.call_torch(lambda: group.all_to_all(parts, sent))
        self._ops.add_rms_norm(
            parts, self.residual, weight, eps, own, first=slot == EMBEDDING, post_norm=post_norm
        )
        self._ops.call_torch(lambda: group.all_gather(normed, own))


class _OneShot(Reduction):
    def part(self, slot: int) -> Tensor:
        return self._buffers.peers.part(slot, *self.residual.shape)

    def add_norm(self, slot: int, weight: Tensor, eps: float, post_norm: Tensor | None = None) -> None:
        peers, first = self._buffers.peers, slot == EMBEDDING
        self._ops.reduce_rms_norm(
            peers, slot, self.residual, weight, eps, self.normed, first=first, post_norm=post_norm
        )


_REDUCTIONS: dict[Method | None, type[Reduction]] = {
    None: Reduction,
    Method.GATHER: _Gather,
    Method.SLICES: _Slices,
    Method.ONE_SHOT: _OneShot,
    Method.ALL_REDUCE: _AllReduce,
}


class ReductionBuffers:
    """Room for reductions of up to `rows` rows, and for a `gather` of `most_gathered` values a rank."""

    group: TensorParallel
    peers: PeerBuffers

    def __init__(
        self,
        backend: Backend,
        rows: int,
        hidden: int,
        group: TensorParallel | None = None,
        peers: PeerBuffers | None = None,
        most_gathered: int = 0,
    ) -> None:
        self.backend, ranks = backend, group.size if group else 1
        share = math.ceil(rows / ranks)
        self.residual = backend.zeros((rows, hidden), torch.float32)
        self.part = backend.zeros((ranks * share, hidden), torch.float32)
        self.normed = backend.zeros((ranks * share, hidden), backend.buffer_type)
        if group:
            self.group = group
            self.normed_slice = backend.zeros((share, hidden), backend.buffer_type)
            self._received = backend.zeros((ranks * max(rows * hidden, most_gathered),), torch.float32)
        if peers:
            self.peers = peers

    def reduction(self, method: Method | None, rows: int) -> Reduction:
        """Returns the reduction for one pass. A model on one rank has no method."""
        return _REDUCTIONS[method](self, rows)

    def received(self, like: Tensor) -> Tensor:
        """Returns room for such a tensor from each rank. Every call gives the same memory."""
        return self._received[: self.group.size * like.numel()].view(self.group.size, *like.shape)

    def gather(self, part: Tensor) -> Tensor:
        """Returns every rank's `part` (fp32), valid until the next collective."""
        parts = self.received(part)
        self.backend.call_torch(lambda: self.group.all_gather(parts, part))
        return parts
