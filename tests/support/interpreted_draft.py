"""The draft worker, with Triton's interpreter set up as it is in the tests' own process."""

import pytest

from ssd_runtime.speculation.draft_model.worker import serve
from ssd_runtime.workers.process import worker_main
from support.interpreter import shuffle_programs, skip_wasted_work

if __name__ == "__main__":
    shuffle_programs(pytest.MonkeyPatch(), seed=1)
    skip_wasted_work(pytest.MonkeyPatch())
    worker_main(serve)
