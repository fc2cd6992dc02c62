"""A rank's worker with the fault that `plant` chose. Only the other ranks have it, never rank 0."""

import os
import time
from pathlib import Path
from unittest.mock import patch

import torch

from ssd_kernels.peers import PeerBuffers
from ssd_runtime.ranks import local
from ssd_runtime.ranks.collectives import Collectives
from ssd_runtime.ranks.host_block import HostBlock
from ssd_runtime.ranks.worker import serve
from ssd_runtime.workers.process import WorkerProcess, worker_main


def plant(monkeypatch, fault):
    """Makes the ranks that start from now on run `fault`, a function of this file, before they serve."""

    def worker(_module, role, cores, environment):
        return WorkerProcess(__name__, role, cores, {**environment, "PLANTED_FAULT": fault.__name__})

    monkeypatch.setattr(local, "WorkerProcess", worker)


def wrong_all_to_all():
    real = Collectives.all_to_all

    def all_to_all(self, received, sent):
        real(self, received, sent)
        received[0, -1] += 1

    patch.object(Collectives, "all_to_all", all_to_all).start()


def hung_all_to_all():
    patch.object(Collectives, "all_to_all", lambda *_: time.sleep(600)).start()


def unshared_part():
    """Its partial sums never reach the shared block."""
    patch.object(PeerBuffers, "part", lambda _, slot, rows, hidden: torch.zeros(rows, hidden)).start()


def absent_reduction():
    """Its flags never reach the other ranks."""
    patch("ssd_kernels.triton.layers.TritonLayers.reduce_rms_norm").start()


def refused_mapping():
    patch.object(HostBlock, "map", side_effect=OSError("no access")).start()


def slow_unmapping():
    def unmap(_):
        time.sleep(0.3)
        Path(os.environ["UNMAPPED_FILE"]).touch()

    patch.object(HostBlock, "unmap", unmap).start()


if __name__ == "__main__":
    globals()[os.environ["PLANTED_FAULT"]]()
    worker_main(serve)
