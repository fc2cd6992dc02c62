"""Reads what a row says besides its prompt: its decoding and its time, or a trace's lengths."""

import math
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any

from ssd_runtime.errors import InputError
from ssd_runtime.sampling_params import SamplingParams
from ssd_tune.measure.traffic import BLOCK_TOKENS
from ssd_tune.workloads import layouts
from ssd_tune.workloads.fields import parsed_cell
from ssd_tune.workloads.options import Holders
from ssd_tune.workloads.rows import RowError, is_empty, keys_named, listed, plain_name
from ssd_tune.workloads.workload import Request

_DECODING_KEYS = tuple(layouts.DECODING_KEYS)
_LATEST_SECOND = 1e11  # since 1970. A larger number counts in thousandths, or in less
_MOST_TOKENS = 2**24


def read_decoding(holders: Holders, overridden: frozenset[str], read: list[str]) -> Mapping[str, float]:
    """Returns the row's own fields of `SamplingParams`, and adds their paths to `read`."""
    found = {}
    for holder, prefix in holders:  # so the nearest to the prompt wins
        inner = [(holder[key], f"{prefix}{key}.") for key in keys_named(holder, layouts.DECODING_HOLDERS)]
        for each, path in ((holder, prefix), *inner):
            for key in keys_named(each, _DECODING_KEYS) if isinstance(each, Mapping) else ():
                name = layouts.DECODING_KEYS[plain_name(key)]
                if name not in overridden and (value := _number(each[key], key)) is not None:
                    found[name] = value
                    read.append(path + key)
    return _checked(tuple(sorted(found.items())))


@lru_cache(4096)  # so rows that are alike share one
def _checked(items: tuple[tuple[str, float], ...]) -> Mapping[str, float]:
    decoding: dict[str, Any] = dict(items)
    try:
        SamplingParams(**decoding)
    except InputError as error:
        raise RowError(f"the server would refuse it. {str(error).rstrip('.')}") from None
    return decoding


def read_time(holders: Holders) -> tuple[str, float | None]:
    """Returns the path of the row's time, and that time in seconds. None if it has none that can be read."""
    for holder, prefix in holders:
        for key in keys_named(holder, layouts.TIME_KEYS)[:1]:
            return prefix + key, _seconds(holder[key])
    return "", None


def _seconds(value: Any) -> float | None:
    with suppress(ValueError, TypeError, OverflowError):
        seconds = float(value)
        while _LATEST_SECOND < seconds < math.inf:
            seconds /= 1000
        return seconds if math.isfinite(seconds) else None
    with suppress(ValueError):
        time = value if isinstance(value, datetime) else datetime.fromisoformat(str(value).strip())
        return time.replace(tzinfo=time.tzinfo or UTC).timestamp()
    return None


def length_keys(row: Any) -> tuple[str, ...]:
    """Returns the keys of a trace's prompt length and answer length. Any other row has none."""
    if not isinstance(row, Mapping) or keys_named(row, (*layouts.PROMPT_KEYS, *layouts.REQUEST_KEYS)):
        return ()
    return next((keys for names in layouts.LENGTH_KEYS if len(keys := keys_named(row, names)) == 2), ())


def read_lengths(row: Any, overridden: frozenset[str]) -> tuple[Request | None, list[str]]:
    """Returns a trace's request, or None if it had no prompt or no answer; and the keys that were read."""
    if not (read := list(length_keys(row))):
        raise RowError("the row lacks the lengths that the first row has. Correct or remove it")
    prompt, answer = (_count(row[key], key) for key in read)
    own = {} if "max_tokens" in overridden else {"max_tokens": max(1, answer)}
    path, time = read_time([(row, "")])
    if (
        time is not None
        and plain_name(read[0]) == layouts.TIMED_IN_MS
        and not isinstance(row[path], datetime)
    ):
        with suppress(ValueError):
            time = float(row[path]) / 1000
    blocks: tuple[int, ...] = ()
    for key in keys_named(row, ("hash_ids",)):
        blocks = _blocks(row[key], key, prompt)
        read.append(key)
    decoding = _checked(tuple(sorted({**read_decoding([(row, "")], overridden, read), **own}.items())))
    return Request(prompt, decoding, time, blocks) if prompt and answer else None, read


def _blocks(value: Any, key: str, tokens: int) -> tuple[int, ...]:
    blocks = parsed_cell(f'{{"ids": {value}}}', key)["ids"] if isinstance(value, str) and value else value
    if is_empty(blocks):
        return ()
    if not isinstance(blocks, list) or len(blocks) != math.ceil(tokens / BLOCK_TOKENS):
        raise RowError(f"{key!r} must list one id for each {BLOCK_TOKENS} tokens of the prompt. Correct it")
    return tuple(_count(each, key, math.inf) for each in blocks)


def _count(value: Any, key: str, most: float = _MOST_TOKENS) -> int:
    count = _number(value, key)
    if not isinstance(count, int) or not 0 <= count <= most:
        raise RowError(f"{key!r} must be a whole number, not {listed([str(value)])}. Correct it")
    return count


def _number(value: Any, key: str) -> float | None:
    """Returns a value or a table's cell as a number, or None if it is empty. pandas writes that as NaN."""
    if is_empty(value):
        return None
    try:
        number = value if type(value) is int else float(value)
    except (ValueError, TypeError):
        raise RowError(f"{key!r} must be a plain number, not {listed([str(value)])}. Correct it") from None
    return None if number != number else int(number) if number % 1 == 0 else number
