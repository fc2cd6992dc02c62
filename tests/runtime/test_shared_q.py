"""Under `rejection`, the draft's probabilities reach the engine through shared memory."""

import os
import signal
from contextlib import closing, suppress
from pathlib import Path

import pytest
import torch

from ssd_runtime import Engine, Placement, Strategy
from ssd_runtime.speculation.draft_model.client import RemoteDraft
from ssd_runtime.speculation.draft_model.wire import DraftMessage
from ssd_runtime.workers import shared_memory
from ssd_runtime.workers.link import Link
from ssd_runtime.workers.shared_memory import SharedMatrix, anonymous_file
from support.decoding import eventually, exactly, ids, under

PROMPTS = ["Why is the sky blue?", "a", "def add(a, b):"]
PARAMS = [exactly(30, temperature=1, seed=1), exactly(30), exactly(30, temperature=0.7, seed=2)]
SHORT, LONG = (Strategy("sd", length, acceptance="rejection") for length in (2, 6))
SSD = Strategy("ssd", 3, acceptance="rejection")
SETTINGS = {"max_batch": 3, "max_context": 256, "prefill_chunk": 32, "draft_timeout": 120}


@pytest.fixture(scope="module")
def remote(tiny_target, tiny_draft):
    """It starts with no room for q, so that each wider strategy must grow the memory."""
    with Engine.from_models(tiny_target, tiny_draft, **SETTINGS) as engine:
        yield engine


def held_files():
    """The anonymous files that this process has open or mapped, by inode."""
    maps = Path("/proc/self/maps").read_text().splitlines()
    found = {int(line.split()[4]) for line in maps if "memfd:ssd-tune" in line}
    for link in Path("/proc/self/fd").iterdir():
        with suppress(FileNotFoundError):
            found |= {link.stat().st_ino} if "memfd:ssd-tune" in str(link.readlink()) else set()
    return found


def test_a_worker_gives_the_tokens_of_a_draft_in_this_process(remote, tiny_target, tiny_draft):
    placement = Placement(draft="shared")
    with Engine.from_models(tiny_target, tiny_draft, placement=placement, mode="sd", **SETTINGS) as local:
        for strategy in (SHORT, LONG, SHORT):
            ours, theirs = (under(each, strategy).generate(PROMPTS, PARAMS) for each in (remote, local))
            assert ids(ours) == ids(theirs)
            assert 0 < ours[0].stats.accepted < ours[0].stats.drafted


def test_a_reply_holds_only_the_tokens_and_three_numbers(remote, monkeypatch):
    sizes, receive = set(), Link.receive

    def spy(link, timeout=None):
        message = receive(link, timeout)
        sizes.update(map(len, message.parts) if message.kind == DraftMessage.PROPOSALS else ())
        return message

    monkeypatch.setattr(Link, "receive", spy)
    assert under(remote, SSD).generate(PROMPTS, PARAMS)[0].stats.cache_hits
    assert sizes == {4 * (3 + SSD.draft_length)}


def test_a_worker_that_dies_after_its_reply_spoils_nothing_and_its_memory_goes(remote, monkeypatch):
    expected = ids(under(remote, SSD).generate(PROMPTS, PARAMS))
    before, pid, draft, kept = held_files(), remote.draft_pid, RemoteDraft.draft, []

    def killed_after_the_reply(self, queries, strategy):
        proposals = draft(self, queries, strategy)
        if not kept:
            kept.extend([proposals[0].q, proposals[0].q.clone()])
            os.kill(pid, signal.SIGKILL)
        return proposals

    monkeypatch.setattr(RemoteDraft, "draft", killed_after_the_reply)
    output = under(remote, SSD).generate(PROMPTS, PARAMS)[0]
    known = 1 + output.stats.history[0].tokens
    assert len(output.token_ids) == 30 and output.token_ids[:known] == expected[0][:known]
    eventually(lambda: remote.status().draft_restarts == 1 and remote.status().draft == "ready")
    assert ids(under(remote, SSD).generate(PROMPTS, PARAMS)) == expected
    assert torch.equal(*kept)  # the new worker has memory of its own
    kept.clear()
    assert len(held_files()) == len(before) and held_files() != before


class Driver:
    """Stands in for libcuda."""

    def __init__(self, status):
        self.status, self.pinned = status, {}

    def cuMemHostRegister_v2(self, address, size, flags):
        if not self.status:
            self.pinned[address.value] = size.value
        return self.status

    def cuMemHostUnregister(self, address):
        del self.pinned[address.value]


@pytest.mark.parametrize("status", [0, 801])
def test_memory_is_pinned_while_it_is_mapped_or_else_is_plain(status, monkeypatch, caplog):
    driver, before = Driver(status), held_files()
    monkeypatch.setattr(shared_memory, "_driver", lambda: driver)
    ours = SharedMatrix(anonymous_file(), pin=True)
    with closing(ours), closing(SharedMatrix(os.dup(ours.descriptor), pin=False)) as theirs:
        for rows in (2, 200):  # the second is more than a container's /dev/shm holds
            for each in (theirs, ours):
                each.resize(rows, 128_256)
            theirs.values[-1, -1] = rows
            assert ours.values[-1, -1] == rows
            assert driver.pinned == ({} if status else {ours.values.data_ptr(): 4 * rows * 128_256})
    assert not driver.pinned and held_files() == before
    assert ("could not be pinned (CUDA error 801)" in caplog.text) == bool(status)
