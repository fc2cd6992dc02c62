"""Finds the YAML file that a preset's name stands for."""

from collections.abc import Sequence
from pathlib import Path

from ssd_runtime.errors import InputError
from ssd_runtime.validation import did_you_mean

SUFFIXES = (".yaml", ".yml")
_PACKAGE = Path(__file__).resolve().parents[1]
_WITHOUT_A_PRESET = {
    "model": " For any other model use model.target=ID_OR_DIR, and model.draft=ID_OR_DIR if it has a draft.",
    "workload": " For your own prompts use workload.path=FILE.",
}


def packaged(folder: str) -> Path:
    """Locates `conf` or `search_spaces`: inside the package in a wheel, beside it in a checkout."""
    return _PACKAGE / folder if (_PACKAGE / folder).is_dir() else _PACKAGE.parent / folder


def _preset_files(group: str, config_dir: Path | None) -> dict[str, list[Path]]:
    """Returns a group's files by preset name. The user's come before the packaged one, and so win."""
    home = config_dir or Path()
    folders = [home / "conf" / group, home / group]
    if group == "space":
        folders.append(home / "search_spaces")
    files: dict[str, list[Path]] = {}
    for folder in (*folders, _packaged_folder(group)):
        for path in sorted(folder.glob("*.y*ml")):
            known = files.get(path.stem, [])
            if path.suffix in SUFFIXES and path.is_file() and not any(map(path.samefile, known)):
                files[path.stem] = [*known, path]
    return dict(sorted(files.items()))


def preset_names(group: str) -> list[str]:
    """Returns the packaged presets' names only, since the user's folders may hold other programs' files."""
    return sorted(path.stem for path in _packaged_folder(group).glob("[!_]*.yaml"))


def _packaged_folder(group: str) -> Path:
    return packaged("search_spaces") if group == "space" else packaged("conf") / group


def find_preset(group: str, name: str, config_dir: Path | None, children: Sequence[Path] = ()) -> Path:
    """Returns the file of a preset.

    `children` are the files that extend it. They are skipped, so a user's file can extend the one it hides.
    """
    files = _preset_files(group, config_dir)
    places = [children[-1].parent] if children else []
    if config_dir:
        places.append(config_dir)
    if name.lower().endswith(SUFFIXES):
        path = Path(name).expanduser()
        candidates = [*(place / path for place in places), path, *files.get(name.rsplit(".", 1)[0], [])]
    else:
        candidates = [place / (name + suffix) for place in places for suffix in SUFFIXES]
        candidates += files.get(name, files.get(name.lower(), []))
        candidates += [Path(name + suffix) for suffix in SUFFIXES]
    for path in candidates:
        if path.is_file() and not any(map(path.samefile, children)):
            return path
    if any(path.is_file() for path in candidates):
        raise InputError(f"{children[-1]} extends {name!r}, which leads back to it. Correct its defaults.")
    where = f" in the defaults of {children[-1]}" if children else ""
    if name.lower().endswith(SUFFIXES):
        raise InputError(f"The {group} file {name}{where} does not exist. Check the path.", group)
    hint = did_you_mean(name.lower(), [known for known in files if not known.startswith("_")])
    raise InputError(f"Unknown {group} {name!r}{where}. {hint}{_WITHOUT_A_PRESET.get(group, '')}", group)
