"""Where trials are kept: a journal file in the output folder, or a database that many machines share."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import optuna
from filelock import FileLock, Timeout
from optuna.storages import BaseStorage, JournalStorage, RDBStorage
from optuna.storages.journal import JournalFileBackend, JournalFileSymlinkLock
from sqlalchemy import NullPool, create_engine, text
from sqlalchemy.exc import SQLAlchemyError

from ssd_runtime.errors import EngineError, InputError
from ssd_tune.search.command_line import hide_password

JOURNAL = "study.log"
HEARTBEAT_SECONDS = 10
_STORAGE_ERRORS = (SQLAlchemyError, optuna.exceptions.StorageInternalError)


@contextmanager
def open_storage(url: str | None, folder: Path) -> Iterator[BaseStorage]:
    """Opens the database at `url`, or else the journal in `folder`. Locks out other searches."""
    lock = FileLock(folder / ".lock", timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise InputError(
            f"Another search is writing to {folder}. Give this one its own out=.", "out"
        ) from None
    try:
        if url is None:
            yield _journal(folder / JOURNAL)
        else:
            with _database(url) as storage:
                yield storage
    finally:
        lock.release()


class _NoLock(JournalFileSymlinkLock):
    """Locks nothing. The folder is locked already, and Optuna's lock breaks if a signal hits its release."""

    def acquire(self) -> bool:
        return True

    def release(self) -> None:
        pass


def _journal(path: Path) -> BaseStorage:
    """Opens the journal, without the half line and the running trials that a killed search leaves."""
    with path.open("a+b") as file:
        file.seek(0)
        file.truncate(file.read().rfind(b"\n") + 1)
    try:
        storage = JournalStorage(JournalFileBackend(str(path), _NoLock(str(path))))
    except (ValueError, KeyError, TypeError, AssertionError) as error:
        raise InputError(f"{path} is damaged ({error}). Delete it to search afresh.", "out") from None
    for study in storage.get_all_studies():
        for trial in storage.get_all_trials(study._study_id, states=[optuna.trial.TrialState.RUNNING]):
            storage.set_trial_state_values(trial._trial_id, optuna.trial.TrialState.FAIL)
    return storage


@contextmanager
def _database(url: str) -> Iterator[BaseStorage]:
    scheme, separator, rest = url.partition("://")
    if not separator or scheme.partition("+")[0] not in ("postgresql", "postgres"):
        raise InputError("storage must look like postgresql://USER@HOST/DATABASE, or be left out.", "storage")
    driver = scheme.partition("+")[2] or "psycopg"
    try:
        storage = _connect(f"postgresql+{driver}://{rest}")
    except ImportError:
        raise InputError("storage= needs a driver: pip install 'ssd-tune[postgres]'.", "storage") from None
    except (*_STORAGE_ERRORS, ValueError, RuntimeError) as error:
        message = f"Cannot use the storage: {_cause(error, url)}. Check its address and credentials."
        raise InputError(message, "storage") from None
    try:
        yield storage
    except _STORAGE_ERRORS as error:
        raise EngineError(f"Lost the storage: {_cause(error, url)}. The same command resumes.") from None
    finally:
        storage.remove_session()
        storage.engine.dispose()


def _connect(url: str) -> RDBStorage:
    """Connects under a lock, so that searches that start together do not both make the tables."""
    options = {"connect_args": {"connect_timeout": 10}, "pool_pre_ping": True}
    with create_engine(url, poolclass=NullPool, **options).begin() as connection, warnings.catch_warnings():
        warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
        connection.execute(text("SELECT pg_advisory_xact_lock(hashtext('ssd-tune'))"))
        return RDBStorage(
            url, options, heartbeat_interval=HEARTBEAT_SECONDS, grace_period=3 * HEARTBEAT_SECONDS
        )


def _cause(error: Exception, url: str) -> str:
    text = str(getattr(error, "orig", None) or error.__cause__ or error)
    return hide_password(text, url).strip().partition("\n")[0].rstrip(".")
