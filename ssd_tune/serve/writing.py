"""Writes JSON in short slices of time, so that a large answer holds up neither the loop nor the engine.

One `json.dumps` would hold the GIL throughout, on any thread.
"""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Iterable, Iterator

_SLICE_SECONDS = 0.002
_PAUSE_SECONDS = 0.001
_compact = json.JSONEncoder(separators=(",", ":"), ensure_ascii=False, allow_nan=False).encode


def json_pieces(value: object) -> Iterator[str]:
    """Yields a value's JSON. An iterator is written as a list, and each of its items as one piece."""
    if isinstance(value, dict):
        yield "{"
        for number, (key, item) in enumerate(value.items()):
            yield f"{',' if number else ''}{_compact(key)}:"
            yield from json_pieces(item)
        yield "}"
    elif isinstance(value, list | Iterator):
        yield "["
        for number, item in enumerate(value):
            yield "," if number else ""
            yield from json_pieces(item) if isinstance(value, list) else [_compact(item)]
        yield "]"
    else:
        yield _compact(value)


class SliceWriter:
    """Shared by a server's responses, so that however many are large, there is a pause after each slice."""

    def __init__(self) -> None:
        self._pause = asyncio.Lock()

    async def slices(self, pieces: Iterable[str]) -> AsyncIterator[bytes]:
        """Yields the pieces, joined. What takes less than one slice to make comes with no pause."""
        joined, deadline = [], time.perf_counter() + _SLICE_SECONDS
        for piece in pieces:
            joined.append(piece)
            if time.perf_counter() > deadline:
                yield "".join(joined).encode()
                async with self._pause:
                    await asyncio.sleep(_PAUSE_SECONDS)  # sleep(0) would not let the engine take the GIL
                joined, deadline = [], time.perf_counter() + _SLICE_SECONDS
        if joined:
            yield "".join(joined).encode()
