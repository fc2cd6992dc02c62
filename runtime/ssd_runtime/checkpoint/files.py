"""Where a model's files are: in a folder of the user's, or in a snapshot of the hub's cache."""

import logging
import os
import re
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path

from ssd_runtime.errors import InputError
from ssd_runtime.spec import ModelSource

logger = logging.getLogger(__name__)
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_unobtainable: set[Path] = set()
"""Optional files that the hub could not be asked about. Its client retries for long on each attempt."""


@dataclass(frozen=True)
class ModelFiles:
    name: str
    folder: Path
    commit: str | None = None
    """For a hub model. Its files are downloaded into `folder` as they are asked for."""

    def find(self, filename: str) -> Path | None:
        path = self.folder / filename
        if path.is_file():
            return path
        if self.commit is None:
            return None
        from ssd_runtime.checkpoint.hub import hub_file  # slow to import, and folders never need it

        return hub_file(self.name, filename, self.commit)

    def find_optional(self, filename: str) -> Path | None:
        """Finds a file that many models lack. A hub failure only warns, so a cached model loads offline."""
        path = self.folder / filename
        if path in _unobtainable and not path.is_file():
            return None
        try:
            return self.find(filename)
        except InputError as error:
            logger.warning("Going on without %s, which the model may not have. %s", filename, error)
            _unobtainable.add(path)
            return None


def model_files(source: ModelSource) -> ModelFiles:
    """Finds the folder that holds a model's config.json. A local folder wins over a hub id."""
    name = os.fspath(source.name)
    if not name.strip():
        raise InputError("The model's name is empty. Give a Hugging Face id or a folder.")
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (Path.expanduser raises for an unknown user)
    try:
        if path.is_dir():
            if not (path / "config.json").is_file():
                raise _no_config(path)
            return ModelFiles(name, path.absolute())
        if path.exists():
            raise InputError(
                f"The model {name} is a file. Give the folder that holds config.json and *.safetensors."
            )
        if not _HUB_ID.fullmatch(name):
            raise _no_folder(path)
    except OSError as error:
        raise InputError(f"Cannot open the model folder {name}: {error.strerror}. Check the path.") from None
    from ssd_runtime.checkpoint.hub import hub_file

    config = hub_file(name, "config.json", source.revision)
    if config is None:
        raise InputError(
            f"The hub has no config.json for {name!r}. Check the spelling and the model's format."
        )
    return ModelFiles(name, config.parent, commit=config.parent.name)


def _no_config(folder: Path) -> InputError:
    inner = sorted([*folder.glob("*/config.json"), *folder.glob("snapshots/*/config.json")])
    hint = f"Did you mean {inner[0].parent}?" if inner else "Give a folder in Hugging Face's format."
    return InputError(f"The model folder {folder} has no config.json. {hint}")


def _no_folder(path: Path) -> InputError:
    beside = [entry.name for entry in path.parent.glob("*") if entry.is_dir()]
    close = get_close_matches(path.name, beside, n=1)
    hint = f"Did you mean {path.parent / close[0]}?" if close else "Give a folder or a Hugging Face id."
    return InputError(f"The model folder {path} does not exist. {hint}")
