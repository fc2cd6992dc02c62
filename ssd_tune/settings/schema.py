"""Describes what a settings dataclass declares. A field's docstring is its line in `--help`."""

import dataclasses
from dataclasses import MISSING, dataclass
from functools import cache
from types import UnionType
from typing import Annotated, Any, NewType, Union, get_args, get_origin, get_type_hints

Duration = NewType("Duration", float)
"""Seconds. Written as 90, 90s, 5m, 1h30m or 200ms."""


class Typed(str):
    """A value as it was typed, on the command line or in YAML: not yet a number, a list or null."""


@dataclass(frozen=True)
class Group:
    """Marks a field that `FIELD=NAME` fills from NAME.yaml, in the group that has the field's name."""

    default: str | None = None


@dataclass(frozen=True)
class Positional:
    """Marks a field that may be given with no key."""


@dataclass(frozen=True)
class Setting:
    name: str  # as typed
    attribute: str  # the same, but `from_` for a keyword such as `from`
    type: Any
    default: Any  # dataclasses.MISSING if there is none
    group: Group | None
    positional: bool


@cache
def settings_of(schema: Any) -> dict[str, Setting]:
    hints = get_type_hints(schema, include_extras=True)
    settings = {}
    for field in dataclasses.fields(schema):
        if not field.init:
            continue
        hint = hints[field.name]
        kind, *marks = get_args(hint) if get_origin(hint) is Annotated else (hint,)
        default = field.default if field.default_factory is MISSING else field.default_factory()
        group = next((mark for mark in marks if isinstance(mark, Group)), None)
        name = field.name.removesuffix("_")
        settings[name] = Setting(name, field.name, kind, default, group, Positional() in marks)
    return settings


def alternatives(kind: Any) -> tuple[Any, ...]:
    """Returns the members of a union, or the type itself."""
    return get_args(kind) if get_origin(kind) in (Union, UnionType) else (kind,)


def section_of(kind: Any) -> Any | None:
    """Returns the dataclass that holds the keys below a setting, if it has any."""
    return next((each for each in alternatives(kind) if dataclasses.is_dataclass(each)), None)


def dotted_keys(schema: Any, prefix: str = "") -> dict[str, Setting]:
    """Returns every setting under the key that a user types, each section before its own keys."""
    keys = {}
    for name, setting in settings_of(schema).items():
        keys[prefix + name] = setting
        if section := section_of(setting.type):
            keys |= dotted_keys(section, f"{prefix}{name}.")
    return keys
