"""The one-shot reduction, with each rank in a process of its own and the blocks in shared memory."""

import mmap
import multiprocessing
import random
import threading
import time

import pytest
import torch

from ssd_kernels.numerics import Numerics
from ssd_kernels.peers import MOST_RANKS, SLOTS, PeerBuffers
from ssd_kernels.registry import open_backend
from ssd_kernels.triton.programs import norm
from support.interpreter import same_bits, shuffle_programs

HIDDEN = 200  # two chunks, the second ragged
STEPS = [(rows, slot) for rows in (2, 1, 3) for slot in (0, 1, 2, 1, 2)]


def shared_blocks(ranks, count=0):
    """Returns each rank's view of blocks that forked processes share, after `count` reductions."""
    size = PeerBuffers.nbytes(3, HIDDEN)
    blocks = torch.frombuffer(mmap.mmap(-1, ranks * size), dtype=torch.int32).view(ranks, -1)
    blocks[:, : MOST_RANKS + SLOTS] = count
    addresses = torch.tensor([block.data_ptr() for block in blocks])
    return [
        PeerBuffers(rank, blocks[rank], addresses, torch.zeros(1, dtype=torch.int32)) for rank in range(ranks)
    ]


def run_rank(peers, monkeypatch):
    """Exits with 0 if every reduction has the bits of `add_rms_norm` on the gathered parts."""
    torch.set_num_threads(1)
    delays, generator = random.Random(peers.rank), torch.Generator().manual_seed(0)

    def pause():
        time.sleep(delays.choice([0, 0, 0, 0.003, 0.04]))

    shuffle_programs(monkeypatch, peers.rank, pause)
    backend, right = open_backend(Numerics("triton", "bf16", "bf16")), True
    gain, residuals = torch.randn(HIDDEN, generator=generator), torch.zeros(2, 3, HIDDEN)
    for rows, slot in STEPS:
        parts = torch.randn(len(peers.addresses), rows, HIDDEN, generator=generator)
        residual, out = residuals[:, :rows], torch.zeros(2, rows, HIDDEN, dtype=torch.bfloat16)
        pause()
        peers.part(slot, rows, HIDDEN).copy_(parts[peers.rank])
        options = {"first": slot == 0, "post_norm": gain.flip(0) if rows + slot == 3 else None}
        backend.reduce_rms_norm(peers, slot, residual[0], gain, 0.01, out[0], **options)
        backend.add_rms_norm(parts, residual[1], gain, 0.01, out[1], **options)
        right &= same_bits(*residual) and same_bits(*out)
    raise SystemExit(0 if right else 3)


def statuses(blocks, monkeypatch):
    fork = multiprocessing.get_context("fork")
    processes = [fork.Process(target=run_rank, args=(peers, monkeypatch), daemon=True) for peers in blocks]
    for process in processes:
        process.start()
    deadline = time.monotonic() + 300
    for process in processes:
        process.join(max(0, deadline - time.monotonic()))
        process.kill()
    return [process.exitcode for process in processes]


@pytest.mark.parametrize(
    ("ranks", "count"), [(2, 0), (4, 2**31 - 6)], ids=["from new", "as the count overflows"]
)
def test_ranks_with_random_delays_get_the_gathers_bits(monkeypatch, ranks, count):
    assert statuses(shared_blocks(ranks, count), monkeypatch) == [0] * ranks


def test_without_the_wait_they_do_not(monkeypatch):
    monkeypatch.setattr(norm, "_await_ranks", lambda *_: None)
    assert 3 in statuses(shared_blocks(2), monkeypatch)


def test_the_stop_word_ends_a_wait_for_a_lost_rank():
    peers, backend = shared_blocks(2)[0], open_backend(Numerics("triton"))
    operands = peers, 0, torch.zeros(1, HIDDEN), torch.ones(HIDDEN), 0.01, torch.zeros(1, HIDDEN)
    waiting = threading.Thread(target=backend.reduce_rms_norm, args=operands, daemon=True)
    waiting.start()
    waiting.join(1)
    assert waiting.is_alive()
    peers.stop[0] = 1
    waiting.join(120)
    assert not waiting.is_alive()


@pytest.mark.parametrize(("slot", "rows"), [(SLOTS, 1), (0, 4)])
def test_a_part_outside_the_block_is_refused(slot, rows):
    with pytest.raises(ValueError, match="no slot"):
        shared_blocks(2)[0].part(slot, rows, HIDDEN)
