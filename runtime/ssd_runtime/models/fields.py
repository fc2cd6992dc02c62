"""Typed values from a model's JSON files. A null counts as absent, and 3.0 as 3."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from reprlib import repr as shortened
from typing import Any

from ssd_runtime.errors import InputError

_LARGEST_COUNT = 2**31 - 1


def _is_number(value: object, low: float, high: float) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and low <= value <= high


@dataclass(frozen=True)
class Fields:
    values: Mapping[str, Any]
    origin: str
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """A family's values for keys that are left out. A null takes the call's default first."""

    def with_defaults(self, **defaults: object) -> "Fields":
        return replace(self, defaults={**self.defaults, **defaults})

    def has(self, key: str) -> bool:
        return self.values.get(key) is not None

    def get(self, key: str, default: object = None) -> Any:
        """Returns the key's value or `default`. With no default, the key is required."""
        if self.has(key):
            return self.values[key]
        if key in self.defaults and (key not in self.values or default is None):
            return self.defaults[key]
        if default is None:
            raise InputError(f"{self.origin} lacks {key}. Add it, or download the model again.")
        return default

    def wrong(self, key: str, expected: str) -> InputError:
        value = shortened(self.values.get(key))
        return InputError(f"In {self.origin}, {key} must be {expected}, not {value}. Correct the file.")

    def unsupported(self, feature: str, remedy: str = "Choose another model.") -> InputError:
        return InputError(f"{self.origin} asks for {feature}, which is not supported. {remedy}")

    def count(self, key: str, default: int | None = None, *, low: int = 1) -> int:
        value = self.get(key, default)
        if not _is_number(value, low, _LARGEST_COUNT) or value != int(value):
            raise self.wrong(key, f"a whole number from {low} to {_LARGEST_COUNT}")
        return int(value)

    def positive(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if not _is_number(value, 1e-30, 1e30):
            raise self.wrong(key, "a number above 0")
        return float(value)

    def flag(self, key: str, default: bool = False) -> bool:
        value = self.get(key, default)
        if value not in (True, False):
            raise self.wrong(key, "true or false")
        return bool(value)

    def text(self, key: str, default: str | None = None) -> str:
        value = self.get(key, default)
        if not isinstance(value, str):
            raise self.wrong(key, "text")
        return value

    def names(self, key: str) -> list[str]:
        value = self.get(key, [])
        if not isinstance(value, list) or not all(isinstance(item, str) for item in value):
            raise self.wrong(key, "a list of names")
        return value

    def numbers(self, key: str) -> tuple[float, ...]:
        value = self.get(key, [])
        if not isinstance(value, list) or not all(_is_number(item, -1e30, 1e30) for item in value):
            raise self.wrong(key, "a list of numbers")
        return tuple(map(float, value))

    def section(self, key: str) -> "Fields":
        value = self.get(key, {})
        if not isinstance(value, Mapping):
            raise self.wrong(key, "an object")
        return Fields(value, f"{key} in {self.origin}")

    def token_ids(self, key: str, vocabulary: int) -> tuple[int, ...]:
        """Reads one id or a list. An id outside the vocabulary can never be chosen, and is left out."""
        value = self.get(key, [])
        ids = value if isinstance(value, list) else [value]
        if not all(_is_number(token, -1, _LARGEST_COUNT) and token == int(token) for token in ids):
            raise self.wrong(key, "a token id or a list of them")
        return tuple(dict.fromkeys(int(token) for token in ids if 0 <= token < vocabulary))
