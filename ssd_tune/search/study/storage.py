"""Where trials are kept: a journal file in the output folder, or a database that many machines share."""

import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path

import optuna
from filelock import FileLock, Timeout
from optuna.storages import BaseStorage, RDBStorage
from sqlalchemy import NullPool, create_engine, text
from sqlalchemy.exc import SQLAlchemyError

from ssd_runtime.errors import EngineError, InputError
from ssd_tune.search.command_line import hide_password
from ssd_tune.search.study.journal import open_journal

JOURNAL = "study.log"
HEARTBEAT_SECONDS = 10
_STORAGE_ERRORS = (SQLAlchemyError, optuna.exceptions.StorageInternalError)


@contextmanager
def open_storage(url: str | None, folder: Path) -> Iterator[BaseStorage]:
    """Opens the database at `url`, or else the journal in `folder`. Locks out other searches."""
    with ExitStack() as stack:
        stack.enter_context(_locked(folder))
        if url is not None:
            yield stack.enter_context(_database(url))
            return
        if (linked := (folder / JOURNAL).resolve().parent) != folder.resolve():
            stack.enter_context(_locked(linked))
        yield open_journal(folder / JOURNAL)


def _locked(folder: Path) -> AbstractContextManager[object]:
    try:
        return FileLock(folder / ".lock", timeout=0).acquire()
    except Timeout:
        message = f"Another search is writing to {folder}. Give this one its own out=."
        raise InputError(message, "out") from None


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
