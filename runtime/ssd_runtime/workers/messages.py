"""Specs and their parts as JSON values, for messages between processes of one release."""

import json
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from types import UnionType
from typing import Any, TypeVar, Union, cast, get_args, get_origin, get_type_hints

T = TypeVar("T")


def to_json(value: Any) -> Any:
    """Returns nested dataclasses, mappings and tuples as the plain values that `json.dumps` takes."""
    if is_dataclass(value):
        return {field.name: to_json(getattr(value, field.name)) for field in fields(value)}
    if isinstance(value, Mapping):
        return {str(key): to_json(item) for key, item in value.items()}
    return [to_json(item) for item in value] if isinstance(value, list | tuple) else value


def encode_json(value: Any) -> bytes:
    return json.dumps(to_json(value)).encode()


def from_json(kind: type[T], value: Any) -> T:
    """Rebuilds what `to_json` converted, guided by type annotations. It trusts the sender."""
    return cast(T, _build(kind, value))


def _build(kind: Any, value: Any) -> Any:
    if not isinstance(value, dict | list):
        return value
    origin, arguments = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType):
        structured = [each for each in arguments if is_dataclass(each) or isinstance(get_origin(each), type)]
        return _build(structured[0], value)
    if isinstance(value, list):
        items = [_build(arguments[0] if arguments else Any, item) for item in value]
        return tuple(items) if origin is tuple else items
    if isinstance(kind, type) and is_dataclass(kind):
        hints = get_type_hints(kind)
        return kind(**{name: _build(hints[name], item) for name, item in value.items()})
    key_kind, item_kind = arguments or (str, Any)
    return {int(key) if key_kind is int else key: _build(item_kind, item) for key, item in value.items()}
