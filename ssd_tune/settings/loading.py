"""Builds a typed settings object from presets, with the overrides on top."""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import MISSING, is_dataclass, make_dataclass
from difflib import get_close_matches
from pathlib import Path
from types import NoneType
from typing import Annotated, Any, TypeVar, cast, get_origin

from ssd_runtime.errors import InputError
from ssd_tune.settings.presets import preset_names
from ssd_tune.settings.schema import Group, Typed, alternatives, dotted_keys, section_of, settings_of

T = TypeVar("T")
Overrides = Iterable[str] | Mapping[str, Any]
_OVERRIDE = re.compile(r"\+{0,2}([A-Za-z_][\w.-]*)=(.*)", re.DOTALL)


def load_settings(schema: type[T], overrides: Overrides = (), config_dir: Path | str | None = None) -> T:
    """Returns the dataclass `schema`, filled from its presets and `overrides`.

    `overrides` are words as on the command line, or a mapping from dotted keys to Python values.
    `config_dir` holds the user's own presets; by default, the working directory.
    """
    from ssd_tune.settings.conversion import convert  # here, so that --help needs no pydantic

    pairs = overrides if isinstance(overrides, Mapping) else parse_words(schema, overrides)
    given = {key.removesuffix("_"): value for key, value in pairs.items()}
    folder = convert(config_dir, Path | None, "config_dir")
    if folder and not folder.is_dir():
        raise InputError(f"config_dir {folder} is not a folder. Check the path.", "config_dir")
    for key in given:
        _check_key(schema, key)
    choices = _take_choices(schema, given)
    values: dict[str, Any] = {}
    origins: dict[str, str] = {}
    if choices:
        from ssd_tune.settings.composition import compose_presets

        values, origins = compose_presets(choices, given, folder)
        _name_after_presets(schema, values, choices, given)
    for key, value in given.items():
        _assign(values, key, value)
        origins.pop(key, None)
    try:
        return cast(T, convert(values, schema))
    except InputError as error:
        if error.field not in origins:
            raise
        raise InputError(f"{origins[error.field]}: {error}", error.field) from None


def load_group(
    schema: type[T],
    group: str,
    name: str | None,
    overrides: Mapping[str, Any] | None = None,
    config_dir: Path | str | None = None,
) -> T:
    """Loads one preset: `load_group(ModelSettings, "model", "smollm2", {"weights": "random"})`."""
    holder = make_dataclass("Holder", [(group, Annotated[schema, Group(name)])])
    dotted = {f"{group}.{key}": value for key, value in (overrides or {}).items()}
    return cast(T, getattr(load_settings(holder, dotted, config_dir), group))


def parse_words(schema: Any, words: Iterable[str]) -> dict[str, Any]:
    """Splits each word at its first `=`. As in Hydra, the last of two values for a key wins."""
    settings = settings_of(schema)
    given: dict[str, Any] = {}
    keyless = []
    for word in words:
        match = _OVERRIDE.fullmatch(word)
        # Not Path.exists, which raises for a word that is too long to be a file's name.
        if match and (match[1].partition(".")[0] in settings or not os.path.exists(word)):  # noqa: PTH110
            given[match[1]] = Typed(match[2])
        else:
            keyless.append(word)
    free = [name for name, setting in settings.items() if setting.positional and name not in given]
    for word in keyless:
        if word.startswith("-"):
            key, _, value = word.lstrip("-").partition("=")
            placeholder = "true" if key == "json" else "VALUE"
            example = f"{key.replace('-', '_')}={value or placeholder}"
            raise InputError(f"Settings take no dashes: write {example} in place of {word}.")
        if not free:
            raise InputError(
                f"Expected KEY=VALUE, not {word!r}. Leave no space around the =, and put quotes around a "
                'value that has spaces: KEY="two words".'
            )
        given[free.pop(0)] = Typed(word)
    return given


def _check_key(schema: Any, key: str) -> None:
    keys = dotted_keys(schema)
    parts = key.split(".")
    parents = [keys.get(".".join(parts[:end])) for end in range(1, len(parts))]
    if key in keys or any(parent and _has_free_keys(parent.type) for parent in parents):
        return
    wanted = key.lower().replace("-", "_")
    close = [known for known in keys if known.endswith(f".{wanted}")] or get_close_matches(wanted, keys, n=1)
    hint = f"Did you mean {close[0]!r}? " if close else ""
    section = key.rpartition(".")[0]
    if section not in keys:
        section = ""
    siblings = [known for known in keys if known.rpartition(".")[0] == section] or [section]
    raise InputError(f"Unknown setting {key!r}. {hint}Choose from: {', '.join(siblings)}.", key)


def _has_free_keys(kind: Any) -> bool:
    return any(get_origin(each) in (dict, Mapping) or each is Any for each in alternatives(kind))


def _take_choices(schema: Any, given: dict[str, Any]) -> dict[str, str]:
    """Removes `model=NAME` and its like from `given`, and returns the preset to load for each group."""
    choices = {}
    for name, setting in settings_of(schema).items():
        if setting.group is None or not isinstance(given.get(name, ""), str | Path | None):
            continue  # no group, or the caller has built its value
        choice = given.pop(name, setting.group.default)
        if choice == "null" and NoneType in alternatives(setting.type):
            given[name] = None
        elif choice is not None:
            choices[name] = str(choice)
        elif setting.default is MISSING and not any(key.startswith(f"{name}.") for key in given):
            presets = ", ".join(preset_names(name))
            raise InputError(f"{name} is required. Add {name}=NAME, one of: {presets}.", name)
    return choices


def _name_after_presets(
    schema: Any, values: dict[str, Any], choices: Mapping[str, str], given: Mapping[str, Any]
) -> None:
    """Sets each section's `name` to its preset's, unless the file gives one or the target is overridden."""
    for group, choice in choices.items():
        section = section_of(settings_of(schema)[group].type)
        if section and "name" in settings_of(section) and f"{group}.target" not in given:
            values[group].setdefault("name", re.sub(r"\.ya?ml$", "", Path(choice).name, flags=re.IGNORECASE))


def _assign(values: dict[str, Any], key: str, value: Any) -> None:
    *sections, last = key.split(".")
    for name in sections:
        inner = values.get(name)
        inner = vars(inner) if is_dataclass(inner) else inner
        values[name] = dict(inner) if isinstance(inner, Mapping) else {}
        values = values[name]
    values[last] = value
