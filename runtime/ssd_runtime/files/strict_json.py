"""Parses JSON, and refuses what `json` lets through: repeated keys, NaN, infinity and deep nesting."""

import json
import math
from collections.abc import Callable
from typing import Any

from ssd_runtime.errors import InputError


class RepeatedKeyError(ValueError):
    def __init__(self, key: str, problem: str) -> None:
        super().__init__(problem)
        self.key = key


class TooDeepError(ValueError):
    """More arrays and objects are nested than the decoder allows."""


class StrictDecoder(json.JSONDecoder):
    """A JSON decoder with this module's refusals. Other programs' files may need the `allow_` options."""

    def __init__(
        self,
        max_depth: int = 64,
        *,
        allow_nan: bool = False,
        allow_equal_repeats: bool = False,
        parse_int: Callable[[str], Any] = int,
    ) -> None:
        number = float if allow_nan else _finite
        super().__init__(
            object_pairs_hook=self._members, parse_float=number, parse_constant=number, parse_int=parse_int
        )
        self.max_depth, self._allow_equal_repeats = max_depth, allow_equal_repeats

    def raw_decode(self, s: str, idx: int = 0) -> tuple[Any, int]:
        try:
            value, end = super().raw_decode(s, idx)
        except RecursionError:
            raise TooDeepError from None
        if _is_deeper(value, self.max_depth):
            raise TooDeepError
        return value, end

    def parse(self, text: str, origin: object, remedy: str) -> Any:
        """Returns the value of a whole document. The InputError names `origin`, the cause and `remedy`."""
        try:
            return self.decode(text)
        except json.JSONDecodeError as error:
            problem = f"{origin}, line {error.lineno}, column {error.colno}: not valid JSON ({error.msg})"
        except TooDeepError:
            problem = f"{origin} is nested too deeply: more than {self.max_depth} levels"
        except ValueError as error:
            problem = f"{origin} is not valid JSON: {error}"
        raise InputError(f"{problem}. {remedy}")

    def _members(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        members: dict[str, Any] = {}
        for key, value in pairs:
            if key not in members:
                members[key] = value
            elif not self._allow_equal_repeats:
                raise RepeatedKeyError(key, f"the key {key!r} appears twice in one object")
            elif members[key] != value:
                raise RepeatedKeyError(key, f"it gives {key!r} two different values")
        return members


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text[:20]} is not a finite number")
    return number


def _is_deeper(value: Any, max_depth: int) -> bool:
    level = [value]
    for _ in range(max_depth + 1):
        containers = [each for each in level if isinstance(each, dict | list)]
        if not containers:
            return False
        level = []
        for container in containers:
            level.extend(container.values() if isinstance(container, dict) else container)
    return True
