"""Converts values to their declared types with pydantic, and words its errors for the command line.

The type decides how typed text is read, so text stays text. `--help` does not import this module.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import MISSING, is_dataclass
from functools import partial
from numbers import Real
from pathlib import Path
from types import NoneType
from typing import Any, Literal, get_args, get_origin

from pydantic_core import CoreSchema, SchemaValidator, ValidationError, core_schema
from pydantic_core.core_schema import no_info_before_validator_function as before
from pydantic_core.core_schema import no_info_wrap_validator_function as around

from ssd_runtime.errors import InputError
from ssd_runtime.validation import did_you_mean
from ssd_tune.settings.schema import Duration, Typed, alternatives, section_of, settings_of
from ssd_tune.settings.yaml_files import parse_yaml

_UNITS = {"ms": 0.001, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "hr": 3600, "d": 86400}
_DURATION_PART = r"(\d+(?:\.\d*)?|\.\d+)\s*(ms|sec|min|hr|s|m|h|d)\s*"
_LIST_ITEM = re.compile(r"""\s*(?:"([^"]*)"|'([^']*)'|([^,]*?))\s*(?:,|\Z)""")
_NO_NAME = "[key]"  # in an error's location: pydantic's mark for a mapping's key, ours for a union's member
_MESSAGES = {
    "missing": "{key} is required. Add {key}=VALUE.",
    "dict_type": "{key} has keys of its own: set {key}.KEY, not {key} to {value}.",
    "scalar": "{key} must be {detail}, not {value}.",
}


def convert(value: Any, kind: Any, key: str = "") -> Any:
    """Returns `value` as the type `kind`. `key` is its dotted name, for messages."""
    try:
        return SchemaValidator(_rule(kind, key)).validate_python(value)
    except ValidationError as failure:
        error = failure.errors()[0]
    if isinstance(cause := error.get("ctx", {}).get("error"), InputError):
        raise cause
    names = [part for part in (key, *error["loc"]) if isinstance(part, str) and part not in ("", _NO_NAME)]
    key = ".".join(names)
    message = _MESSAGES.get(error["type"], "{key} cannot be {value}. {detail}.")
    raise InputError(message.format(key=key, value=_shown(error["input"]), detail=error["msg"]), key)


def _rule(kind: Any, key: str) -> CoreSchema:
    """Returns pydantic's schema for a type. A function before each check reads the user's spelling."""
    origin, arguments = get_origin(kind), get_args(kind)
    if len(alternatives(kind)) > 1:
        members: list[Any] = [(_rule(each, key), _NO_NAME) for each in arguments if each is not NoneType]
        union = core_schema.union_schema(members, mode="left_to_right")
        return before(_null, core_schema.nullable_schema(union)) if NoneType in arguments else union
    if origin is Literal:
        return before(partial(_choice, arguments, key), core_schema.literal_schema(list(arguments)))
    if origin is list:
        return before(partial(_items, arguments[0], key), core_schema.list_schema(_rule(arguments[0], key)))
    if origin is tuple:
        items = [_rule(each, key) for each in arguments if each is not ...]
        sequence = core_schema.tuple_schema(items, variadic_item_index=0 if ... in arguments else None)
        return before(partial(_items, arguments[0], key), sequence)
    if origin in (dict, Mapping):
        mapping = core_schema.dict_schema(_rule(arguments[0], key), _rule(arguments[1], key))
        return before(partial(_as_yaml, key), mapping)
    if kind in (Any, object):
        return before(partial(_untyped, key), core_schema.any_schema())
    if section_of(kind):
        fields = {}
        for name, setting in settings_of(kind).items():
            rule = _rule(setting.type, _below(key, name))
            fields[name] = core_schema.typed_dict_field(rule, required=setting.default is MISSING)
        return around(partial(_section, kind, key), core_schema.typed_dict_schema(fields))
    read, check, wanted = _SCALARS[kind]
    return core_schema.custom_error_schema(before(read, check), "scalar", custom_error_message=wanted)


def _section(schema: Any, key: str, value: Any, validate: Callable[[Any], dict[str, Any]]) -> Any:
    if isinstance(value, schema):
        return value
    if isinstance(value, Typed) and value.startswith("{"):
        value = _as_yaml(key, value)
    settings = settings_of(schema)
    if isinstance(value, Mapping):
        value = {str(name).removesuffix("_"): item for name, item in value.items()}
        for name, item in value.items():
            if name not in settings:
                hint = did_you_mean(name.lower(), settings)
                raise InputError(f"Unknown setting '{_below(key, name)}'. {hint}", _below(key, name))
            if is_dataclass(settings[name].default) and isinstance(item, Mapping):
                value[name] = {**vars(settings[name].default), **item}
        # A default stays the same object, so that a section can tell it from an equal value that was given.
        value = {name: item for name, item in value.items() if item is not settings[name].default}
    return schema(**{settings[name].attribute: item for name, item in validate(value).items()})


def _choice(options: tuple[Any, ...], key: str, value: Any) -> Any:
    names = {_word(option): option for option in options}
    if _word(value) not in names:
        raise InputError(f"Unknown {key} {_shown(value)}. {did_you_mean(_word(value), names)}", key)
    return names[_word(value)]


def _items(item_kind: Any, key: str, value: Any) -> Any:
    """Returns a list setting's items. "[a,b]" has two. So has "a,b", unless the items are text or paths."""
    value = _null(value)
    is_nested = isinstance(value, Typed) and "[" in value[1:]  # as in [adaptive,[2,1]]
    if _has_parts(item_kind) or (is_nested and any(map(_has_parts, alternatives(item_kind)))):
        value = _as_yaml(key, value)
    if isinstance(value, Typed):
        bracketed = value.startswith("[") and value.endswith("]")
        if not bracketed and item_kind in (str, Path):
            return [value] if value else []
        matches = _LIST_ITEM.findall(value[1:-1] if bracketed else value)
        return [item for groups in matches if (item := "".join(groups))]
    if value is None:
        return []
    return value if isinstance(value, list | tuple) else [value]


def _has_parts(kind: Any) -> bool:
    return bool(section_of(kind)) or get_origin(kind) in (tuple, list, dict)


def _as_yaml(key: str, value: Any) -> Any:
    """Reads the structure of typed text. Its parts stay as typed, for their own types to read."""
    if isinstance(value, Mapping):
        return {name: _as_yaml(_below(key, name), item) for name, item in value.items()}
    return parse_yaml(str(value), key, as_typed=True).content if isinstance(value, Typed) else value


def _untyped(key: str, value: Any) -> Any:
    """Reads typed text as YAML does, for a value that has no declared type."""
    if isinstance(value, Mapping):
        return {name: _untyped(key, item) for name, item in value.items()}
    if isinstance(value, list):
        return [_untyped(key, item) for item in value]
    return parse_yaml(str(value), key).content if isinstance(value, Typed) else value


def _null(value: Any) -> Any:
    return None if isinstance(value, Typed) and value == "null" else value


def _word(value: Any) -> str:
    return str(value).strip().lower()


def _whole(value: Any) -> int | float:
    """Returns an int for any whole number, since pydantic turns no float beyond 64 bits into one."""
    if re.fullmatch(r"[+-]?[\d_]+", text := _word(value)):
        return int(text)  # a long seed stays exact
    if text.startswith(("0x", "0b")):
        return int(text, 0)
    number = float(text)
    return int(number) if number.is_integer() else number


def _seconds(value: Any) -> float:
    text = _word(value)
    if not re.fullmatch(f"(?:{_DURATION_PART})+", text):
        return float(text)
    return sum(float(count) * _UNITS[unit] for count, unit in re.findall(_DURATION_PART, text))


def _text(value: Any) -> str:
    if isinstance(value, bool | float) or not isinstance(value, str | Real | Path):
        raise ValueError  # a float too, since Python has already turned 3.10 into 3.1
    return str(value)


def _path(value: Any) -> Path:
    if not (text := _text(value)) or "\0" in text:
        raise ValueError
    try:
        return Path(text).expanduser()
    except RuntimeError:  # the ~ of an unknown user
        raise ValueError from None


def _below(key: str, name: object) -> str:
    return f"{key}.{name}" if key else str(name)


def _shown(value: Any) -> str:
    text = "nothing" if value in (None, "") else repr(value)
    return text if len(text) <= 80 else text[:77] + "..."


_finite_float = partial(core_schema.float_schema, allow_inf_nan=False)
# For each declared type: what reads the value, what pydantic then checks, and what a message asks for.
_SCALARS: dict[Any, tuple[Callable[[Any], Any], CoreSchema, str]] = {
    bool: (_word, core_schema.bool_schema(), "true or false"),
    int: (_whole, core_schema.int_schema(), "a whole number"),
    float: (lambda value: float(_word(value)), _finite_float(), "a number"),
    str: (_text, core_schema.any_schema(), "text"),
    Path: (_path, core_schema.any_schema(), "a path"),
    Duration: (_seconds, _finite_float(ge=0), "a duration such as 90s, 5m or 1h"),
}
