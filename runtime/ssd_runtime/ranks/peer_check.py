"""Compares one-shot reductions with gathered ones. Only the GPUs themselves can prove the kernel."""

import torch
from torch import Tensor

from ssd_kernels.backend import Backend
from ssd_kernels.peers import PeerBuffers
from ssd_kernels.tiles import LinearShape
from ssd_runtime.models.reduce_methods import Method, peer_rows
from ssd_runtime.models.reduction import ATTENTION, EMBEDDING, MLP, ReductionBuffers
from ssd_runtime.steps.rank_group import RankGroup

_TABLE_ROWS = 61


class PeerCheck:
    """Chains of reductions in a model's order of slots. A kernel writes each part, from a random table."""

    def __init__(self, group: RankGroup, backend: Backend, peers: PeerBuffers, hidden: int) -> None:
        """Computes the gathered results, so every rank must build one. `compare` needs no collective."""
        self._backend, on_gpu = backend, backend.device.type == "cuda"
        layers, turns, most = (16, 4, peer_rows(hidden, group.size)) if on_gpu else (1, 2, 2)
        self._slots = [EMBEDDING, *[ATTENTION, MLP] * layers]
        random = torch.Generator().manual_seed(group.rank)
        table = torch.randn(_TABLE_ROWS, hidden, generator=random, dtype=torch.float32, device="cpu")
        self._table = backend.pack(LinearShape(hidden, _TABLE_ROWS, "fp32"), table)
        self._weight = backend.zeros((hidden,), torch.float32).fill_(1)
        shape = turns, len(self._slots), most
        self._turns = torch.randint(_TABLE_ROWS, shape, generator=random, dtype=torch.int32, device="cpu")
        self._tokens = backend.zeros(shape[1:], torch.int32)
        self._buffers = ReductionBuffers(backend, most, hidden, group, peers)
        self._expected = {rows: self._results(Method.GATHER, rows) for rows in (most, 1)}

    def compare(self) -> None:
        """Raises RuntimeError unless every bit is equal. It waits for the other ranks until it is stopped."""
        results = {rows: self._results(Method.ONE_SHOT, rows) for rows in self._expected}
        for rows, expected in self._expected.items():  # only now, or the other ranks would wait for this one
            if not torch.equal(results[rows], expected):
                raise RuntimeError(f"its sums of {rows} rows differ from the gathered ones")

    def _results(self, method: Method, rows: int) -> Tensor:
        """Returns each turn's last residual and its norm. A wrong part anywhere in the chain changes them."""
        reduction = self._buffers.reduction(method, rows)

        def chain() -> None:
            for slot, tokens in zip(self._slots, self._tokens, strict=True):
                self._backend.embed(self._table, tokens[:rows], reduction.part(slot))
                reduction.add_norm(slot, self._weight, 1e-5)

        replay = self._backend.capture(chain)
        results = []
        for tokens in self._turns:
            self._tokens.copy_(tokens)
            replay()
            results.append(torch.stack([reduction.residual, reduction.normed.float()]))
        self._backend.synchronize()  # before the graph goes
        return torch.stack(results)
