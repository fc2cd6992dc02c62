"""Stores the results of the tuner's passes, each under a key of everything that it depends on."""

import hashlib
import json
import logging
from dataclasses import asdict, is_dataclass
from pathlib import Path
from typing import Any

import platformdirs
from pydantic import TypeAdapter
from pydantic_core import to_jsonable_python

from ssd_runtime.errors import InputError
from ssd_runtime.files.atomic import write_atomically


def default_folder() -> Path:
    return platformdirs.user_cache_path("ssd-tune") / "passes"


def digest_of(key: object) -> str:
    """Returns the SHA-256 of a JSON value, whatever the order of its keys. A dataclass counts as its fields.

    Studies are named by this digest, so it must stay the same in every release.
    """
    return hashlib.sha256(json.dumps(key, sort_keys=True, default=_json_form).encode()).hexdigest()


def _json_form(value: object) -> object:
    if isinstance(value, Path):
        return str(value)
    if is_dataclass(value) and not isinstance(value, type):
        return asdict(value)
    raise TypeError(f"{type(value).__name__} has no JSON form")


class PassCache:
    """Keeps each result in a file of its own, replaced atomically, so that searches can share the folder.

    The cache only saves time: a damaged entry is a miss, and a folder that cannot be written is a warning.
    """

    def __init__(self, cache_dir: Path | str | None = None) -> None:
        self.folder = Path(cache_dir).expanduser() / "passes" if cache_dir else default_folder()

    def get(self, name: str, key: object, kind: Any = Any) -> Any | None:
        """Returns what `put` stored for this pass and key, converted to the type `kind`, or None."""
        try:
            entry = json.loads(self._path(name, key).read_bytes())
            if entry["digest"] != digest_of(entry["value"]):
                return None
            return TypeAdapter(kind).validate_python(entry["value"])
        except (OSError, ValueError, KeyError, TypeError, RecursionError):
            return None

    def put(self, name: str, key: object, value: object) -> None:
        plain = to_jsonable_python(value)
        try:
            write_atomically(self._path(name, key), json.dumps({"digest": digest_of(plain), "value": plain}))
        except (InputError, OSError) as error:
            logging.getLogger(__name__).warning(
                "Cannot write to the cache in %s (%s), so the next search will repeat this work. Set "
                "cache_dir= to a folder that is writable and has room.",
                self.folder,
                getattr(error.__cause__, "strerror", error),
            )

    def _path(self, name: str, key: object) -> Path:
        return self.folder / name / f"{digest_of(key)}.json"
