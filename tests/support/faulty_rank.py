"""A rank's worker with the fault that `plant` chose. Only the other ranks have it, never rank 0."""

import os
import time
from unittest.mock import patch

from ssd_runtime.ranks import local
from ssd_runtime.ranks.collectives import Collectives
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


if __name__ == "__main__":
    globals()[os.environ["PLANTED_FAULT"]]()
    worker_main(serve)
