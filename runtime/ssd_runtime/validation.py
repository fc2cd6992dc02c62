"""Checks on values that callers pass."""

import math
from collections.abc import Collection
from difflib import get_close_matches
from numbers import Integral, Real

from ssd_runtime.errors import InputError


def did_you_mean(word: object, options: Collection[str]) -> str:
    """Returns a sentence with the closest option, if any is close, and one with all of them."""
    close = get_close_matches(str(word), list(options), n=1)
    return (f"Did you mean {close[0]!r}? " if close else "") + f"Choose from: {', '.join(options)}."


def check_choice(name: str, value: object, options: Collection[str]) -> None:
    if not isinstance(value, str) or value not in options:
        raise InputError(f"Unknown {name} {value!r}. {did_you_mean(value, options)}", name)


def check_number(
    name: str, value: object, low: float, high: float = math.inf, *, whole: bool = False, above: bool = False
) -> None:
    """Requires low <= value <= high, or low < value if `above`."""
    if isinstance(value, Integral if whole else Real) and not isinstance(value, bool):
        number = int(value) if isinstance(value, Integral) else float(value)
        if low <= number <= high and number != math.inf and not (above and number == low):
            return
    bounds = f"{'above' if above else 'at least'} {low}" + (f" and at most {high}" if high < math.inf else "")
    raise InputError(f"{name} must be a {'whole ' if whole else ''}number {bounds}, not {value!r}.", name)
