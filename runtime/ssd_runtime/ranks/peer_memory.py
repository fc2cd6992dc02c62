"""The memory that one machine's ranks share for one-shot reductions: opened, checked, stopped and freed."""

import logging
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol

import torch
from torch import Tensor

from ssd_kernels.backend import Backend
from ssd_kernels.peers import PeerBuffers
from ssd_runtime.models.reduce_methods import peer_rows
from ssd_runtime.ranks.collective_check import remedy
from ssd_runtime.ranks.cuda_ipc import CudaBlock
from ssd_runtime.ranks.host_block import HostBlock
from ssd_runtime.ranks.peer_check import PeerCheck
from ssd_runtime.steps.deadlines import failing_after, on_deadline
from ssd_runtime.steps.rank_group import RankGroup

log = logging.getLogger(__name__)
ONE_SHOT_SECONDS = 30.0
"""For the check's one-shot reductions, with their compilation."""
_SETUP_SECONDS = 180.0


class Block(Protocol):
    """This rank's shared memory, and its mappings of the other ranks'."""

    def allocate(self, nbytes: int) -> tuple[Tensor, str]:
        """Returns the block as zero bytes, and the handle by which another process maps it."""

    def map(self, handle: str) -> int:
        """Returns the address of another rank's block in this process."""

    def unmap(self) -> None: ...

    def free(self) -> None: ...


class _Unusable(Exception):
    """One rank could not take a step. Every rank raises it, with the same cause."""


class PeerMemory:
    """One rank's block and mappings. Every rank must call `unmap` before any calls `free`."""

    def __init__(self, group: RankGroup, wanted: bool) -> None:
        self._group, self._wanted = group, wanted
        self._block: Block | None = None
        self._stop_word: Tensor | None = None

    @property
    def held(self) -> bool:
        return self._block is not None

    def open(self, backend: Backend, hidden: int) -> PeerBuffers | None:
        """Returns checked buffers on every rank, or None on every rank."""
        group = self._group
        if not (self._wanted and backend.reads_peer_memory):
            return None
        late = f"The target ranks did not share their memory within {_SETUP_SECONDS:g} s."
        with failing_after(_SETUP_SECONDS, group, late + remedy(backend.device)):
            try:
                peers = self._share(backend, PeerBuffers.nbytes(peer_rows(hidden, group.size), hidden))
                check = PeerCheck(group, backend, peers, hidden)
                group.barrier()  # so that the ranks' deadlines start together
                self._on_every_rank(lambda: self._compare(check))
                return peers
            except _Unusable as cause:
                if group.rank == 0:
                    log.warning("The ranks use collectives, which are slower than peer memory: %s.", cause)
            backend.synchronize()
            self.unmap()
            group.barrier()
            self.free()
        return None

    def stop(self) -> None:
        """Ends this rank's waiting reductions, and all later ones, with wrong values. For any thread."""
        if self._stop_word is not None:
            self._stop_word.numpy()[0] = 1

    def unmap(self) -> None:
        if self._block:
            with suppress(RuntimeError):  # after a device fault every call fails, and closing must not
                self._block.unmap()

    def free(self) -> None:
        block, self._block = self._block, None
        if block:
            with suppress(RuntimeError):
                block.free()

    def _share(self, backend: Backend, nbytes: int) -> PeerBuffers:
        rank, memory = self._group.rank, torch.empty(0)
        addresses = backend.zeros((self._group.size,), torch.int64)
        stop_word = self._stop_word = _stop_word(backend.device)

        def allocate() -> str:
            nonlocal memory
            self._block = CudaBlock(backend.device) if backend.device.type == "cuda" else HostBlock()
            memory, handle = self._block.allocate(nbytes)
            backend.synchronize()  # it must be zero before another rank sets a flag in it
            return handle

        def map_others() -> None:
            for other, handle in enumerate(handles):
                if self._block and handle:
                    addresses[other] = memory.data_ptr() if other == rank else self._block.map(handle)

        handles = self._on_every_rank(allocate)
        self._on_every_rank(map_others)
        return PeerBuffers(rank, memory, addresses, stop_word)

    def _compare(self, check: PeerCheck) -> None:
        try:
            with on_deadline(ONE_SHOT_SECONDS, self.stop) as expired:
                check.compare()
        finally:
            if expired.is_set():
                raise RuntimeError(f"a reduction still waited after {ONE_SHOT_SECONDS:g} s")

    def _on_every_rank(self, step: Callable[[], str | None]) -> list[str | None]:
        """Returns what `step` gave on each rank. A rank on which it fails still answers the others."""
        result = cause = None
        try:
            result = step()
        except Exception as error:
            cause = str(error).partition("\n")[0].rstrip(".") or type(error).__name__
        answers = self._group.exchange([result, cause])
        causes = [f"on rank {rank}, {cause}" for rank, (_, cause) in enumerate(answers) if cause]
        if causes:
            raise _Unusable("; ".join(causes))
        return [result for result, _ in answers]


def _stop_word(device: torch.device) -> Tensor:
    word = torch.zeros(1, dtype=torch.int32, device="cpu")
    if device.type != "cuda":
        return word
    with torch.cuda.device(device):  # or pinning would open this thread's current GPU
        return word.pin_memory()
