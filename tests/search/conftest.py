import pytest

from ssd_tune.search.study.studies import quiet_optuna


@pytest.fixture(autouse=True)
def _quiet_optuna():
    with quiet_optuna():
        yield
