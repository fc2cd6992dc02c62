import pytest

from ssd_tune.search.study.studies import quiet_optuna
from ssd_tune.search.worker.client import SubprocessRunner


@pytest.fixture(autouse=True)
def _quiet_optuna():
    with quiet_optuna():
        yield


@pytest.fixture(scope="module")
def budget_counts_jobs():
    """Makes each job take one second of a search's budget, so that a busy machine cuts no pass short."""
    jobs, ask = [], SubprocessRunner._ask

    def counting(runner, *arguments, **named):
        jobs.append(None)
        return ask(runner, *arguments, **named)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(SubprocessRunner, "_ask", counting)
        patch.setattr(SubprocessRunner, "now", lambda _: float(len(jobs)))
        yield
