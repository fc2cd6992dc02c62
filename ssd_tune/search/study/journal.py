"""study.log: an Optuna journal, with one JSON object on each line. The caller holds the lock on it."""

import codecs
import json
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from optuna.storages import BaseStorage, JournalStorage
from optuna.storages.journal import JournalFileBackend, JournalFileSymlinkLock
from optuna.trial import TrialState
from pydantic import ValidationError

from ssd_runtime.errors import InputError
from ssd_runtime.files.atomic import write_atomically, write_errors

logger = logging.getLogger(__name__)
_DAMAGE = (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, AssertionError, RuntimeError)


class _NoLock(JournalFileSymlinkLock):
    """Locks nothing. The folder is locked already, and Optuna's lock breaks if a signal hits its release."""

    def acquire(self) -> bool:
        return True

    def release(self) -> None:
        pass


class _WholeLines(JournalFileBackend):
    """Takes back a write that fails part-way, since the next line would be joined to its remains."""

    def __init__(self, path: Path) -> None:
        super().__init__(str(path), _NoLock(str(path)))
        self._path = path

    def append_logs(self, logs: list[dict[str, Any]]) -> None:
        with write_errors(self._path):
            size = self._path.stat().st_size
            try:
                super().append_logs(logs)
            except OSError:
                with suppress(OSError):
                    os.truncate(self._path, size)
                raise


def open_journal(path: Path) -> BaseStorage:
    """Opens the journal, without the torn line and the running trials that a killed search leaves."""
    with damage_errors(path):
        _repair(path)
        storage = JournalStorage(_WholeLines(path))
        for study in storage.get_all_studies():
            for trial in storage.get_all_trials(study._study_id, states=[TrialState.RUNNING]):
                storage.set_trial_state_values(trial._trial_id, TrialState.FAIL)
    return storage


@contextmanager
def damage_errors(path: Path) -> Iterator[None]:
    """Turns what Optuna and pydantic raise for content that they did not write into an InputError."""
    try:
        yield
    except InputError:
        raise
    except _DAMAGE as error:
        cause = f"{type(error).__name__}: {error}"
        if isinstance(error, ValidationError):
            first = error.errors()[0]
            cause = f"a trial's {'.'.join(map(str, first['loc']))}: {first['msg']}"
        raise _damaged(path, cause) from None


def _repair(path: Path) -> None:
    """Removes blank lines and a torn last line. Any other damage is raised, and the file stays as it is."""
    content = path.read_bytes() if path.exists() else b""
    # After a power cut, a file's last blocks may read as zeros.
    lines = content.removeprefix(codecs.BOM_UTF8).rstrip(b"\0 \t\r\n").splitlines()
    whole = []
    for number, line in enumerate(lines, 1):
        if _is_object(line):
            whole.append(line + b"\n")
        elif number == len(lines) and line.startswith(b"{"):
            logger.warning("The last line of %s was cut short, and is dropped.", path)
        elif line.strip():
            raise _damaged(path, f"line {number} is no JSON object")
    if (repaired := b"".join(whole)) != content:
        write_atomically(path, repaired)


def _is_object(line: bytes) -> bool:
    try:
        return isinstance(json.loads(line.decode()), dict)
    except ValueError:
        return False


def _damaged(path: Path, cause: str) -> InputError:
    return InputError(f"{path} is damaged ({cause}). Restore it, or delete it to search afresh.", "out")
