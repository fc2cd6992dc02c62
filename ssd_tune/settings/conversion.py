"""Gives values their declared types. The type decides how typed text is read, so text stays text."""

import dataclasses
import math
import re
from collections.abc import Mapping
from dataclasses import MISSING
from numbers import Real
from pathlib import Path
from types import NoneType
from typing import Any, Literal, get_args, get_origin

from ssd_runtime.errors import InputError
from ssd_runtime.validation import did_you_mean
from ssd_tune.settings.schema import Duration, alternatives, section_of, settings_of

_TRUTH = {"true": True, "yes": True, "on": True, "1": True}
_TRUTH |= {"false": False, "no": False, "off": False, "0": False}
_UNITS = {"ms": 0.001, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "hr": 3600, "d": 86400}
_DURATION_PART = r"(\d+(?:\.\d*)?|\.\d+)\s*(ms|sec|min|hr|s|m|h|d)\s*"
_LIST_ITEM = re.compile(r"""\s*(?:"([^"]*)"|'([^']*)'|([^,]*?))\s*(?:,|\Z)""")
_WANTED = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text (in YAML, put it in quotes)",
    Path: "a path",
    Duration: "a duration such as 90s, 5m or 1h",
}


class Typed(str):
    """A value as it was typed on the command line: not yet a number, a list or null."""


def convert(value: Any, kind: Any, key: str) -> Any:
    """`key` is the setting's dotted name, for messages."""
    options = alternatives(kind)
    if NoneType in options and (value is None or (isinstance(value, Typed) and value == "null")):
        return None
    options = tuple(option for option in options if option is not NoneType)
    if len(options) > 1:
        return _first_that_fits(value, options, key)
    (kind,) = options
    origin, arguments = get_origin(kind), get_args(kind)
    if kind in (Any, object) or origin in (dict, Mapping):
        value = _untyped(value, key)
    if kind in (Any, object):
        return value
    if dataclasses.is_dataclass(kind):
        return _section(value, kind, key)
    if origin in (tuple, list):
        return origin(_sequence(value, arguments, origin is tuple and arguments[-1] is not ..., key))
    if origin in (dict, Mapping):
        return {
            convert(name, arguments[0], key): convert(item, arguments[1], f"{key}.{name}")
            for name, item in _mapping(value, key).items()
        }
    if origin is Literal:
        return _choice(value, arguments, key)
    try:
        return _scalar(value, kind)
    except (ValueError, KeyError, OverflowError, RuntimeError):
        raise InputError(f"{key} must be {_WANTED[kind]}, not {_shown(value)}.", key) from None


def _shown(value: Any) -> str:
    text = "nothing" if value in (None, "") else repr(value)
    return text if len(text) <= 80 else text[:77] + "..."


def _scalar(value: Any, kind: Any) -> Any:
    if kind is bool:
        return _TRUTH[str(value).strip().lower()]
    if isinstance(value, bool) or not isinstance(value, str | Real | Path):
        raise ValueError
    if kind in (str, Path):
        if isinstance(value, float) or (kind is Path and (value == "" or "\0" in str(value))):
            raise ValueError  # YAML has already turned 3.10 into 3.1
        return Path(str(value)).expanduser() if kind is Path else str(value)
    text = str(value).strip().lower()
    if kind is int and re.fullmatch(r"[+-]?\d+", text):
        return int(text)  # exactly, however long
    if kind is Duration and re.fullmatch(f"(?:{_DURATION_PART})+", text):
        text = str(sum(float(count) * _UNITS[unit] for count, unit in re.findall(_DURATION_PART, text)))
    number = float(text)
    if not math.isfinite(number) or (kind is int and number % 1) or (kind is Duration and number < 0):
        raise ValueError
    return int(number) if kind is int else number


def _choice(value: Any, options: tuple[Any, ...], key: str) -> Any:
    names = {str(option).lower(): option for option in options}
    if (name := str(value).strip().lower()) not in names:
        raise InputError(f"Unknown {key} {_shown(value)}. {did_you_mean(name, names)}", key)
    return names[name]


def _first_that_fits(value: Any, options: tuple[Any, ...], key: str) -> Any:
    errors = []
    for option in options:
        try:
            return convert(value, option, key)
        except InputError as error:
            errors.append(error)
    raise max(errors, key=lambda error: len(error.field or ""))  # the one that got furthest


def _sequence(value: Any, arguments: tuple[Any, ...], fixed: bool, key: str) -> list[Any]:
    items = _split(value, arguments[0]) if isinstance(value, Typed) else value
    if not isinstance(items, list | tuple):
        items = [] if items is None else [items]
    if fixed and len(items) != len(arguments):
        raise InputError(f"{key} must list {len(arguments)} values, not {len(items)}.", key)
    return [convert(item, arguments[index if fixed else 0], key) for index, item in enumerate(items)]


def _split(text: Typed, item_kind: Any) -> Any:
    """[a,b] is a list. So is a,b, unless the items are text or paths, which may hold a comma."""
    if text == "null":
        return []
    if section_of(item_kind) or get_origin(item_kind) in (tuple, list, dict):
        return _untyped(text, "a list")
    bracketed = text.startswith("[") and text.endswith("]")
    if not bracketed and item_kind in (str, Path):
        return [text] if text else []
    matches = _LIST_ITEM.finditer(text[1:-1] if bracketed else text)
    return [item for match in matches if (item := "".join(part or "" for part in match.groups()))]


def _untyped(value: Any, key: str) -> Any:
    """Where no type is declared, typed text means what it would in a YAML file."""
    if isinstance(value, Typed):
        from ssd_tune.settings.yaml_files import parse_yaml

        return parse_yaml(str(value), key).content
    if isinstance(value, Mapping):
        return {name: _untyped(item, f"{key}.{name}") for name, item in value.items()}
    return value


def _mapping(value: Any, key: str) -> Mapping[Any, Any]:
    if not isinstance(value, Mapping):
        raise InputError(f"{key} has keys of its own: set {key}.KEY, not {key} to {_shown(value)}.", key)
    return value


def _section(value: Any, schema: Any, key: str) -> Any:
    if isinstance(value, schema):
        return value
    if isinstance(value, Typed) and value.startswith("{"):
        value = _untyped(value, key)
    prefix, settings, fields = f"{key}." if key else "", settings_of(schema), {}
    for attribute, item in _mapping(value, key).items():
        name = str(attribute).removesuffix("_")
        if name not in settings:
            hint = did_you_mean(name.lower(), settings)
            raise InputError(f"Unknown setting '{prefix}{name}'. {hint}", f"{prefix}{name}")
        default = settings[name].default
        if dataclasses.is_dataclass(default) and isinstance(item, Mapping):
            item = vars(default) | dict(item)
        fields[name] = convert(item, settings[name].type, prefix + name)
    for name, setting in settings.items():
        if name not in fields and setting.default is MISSING:
            raise InputError(f"{prefix}{name} is required. Add {prefix}{name}=VALUE.", prefix + name)
    return schema(**{settings[name].attribute: item for name, item in fields.items()})
