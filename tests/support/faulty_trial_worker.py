"""A trial worker in which some draft lengths really crash, hang, run out of memory or lose their draft."""

import os
import signal
import time
from functools import partial

from ssd_runtime.errors import OutOfMemory
from ssd_runtime.workers.process import worker_main
from ssd_tune.measure import Load
from ssd_tune.search.worker.jobs import Jobs, serve


class FaultyJobs(Jobs):
    def run(self, load: Load):
        match self.engine.spec.policy.at(1).lookahead:
            case 11:
                os.kill(os.getpid(), signal.SIGALRM)
                time.sleep(600)
            case 12:
                time.sleep(600)
            case 13:
                raise OutOfMemory("The engine ran out of memory.")
            case 14:
                os.kill(self.engine.draft_pid, signal.SIGKILL)
        return super().run(load)


if __name__ == "__main__":
    worker_main(partial(serve, jobs=FaultyJobs()))
