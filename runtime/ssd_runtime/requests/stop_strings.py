"""Finds stop strings in a text that arrives in pieces."""

from collections.abc import Sequence


class StopSearch:
    """Keeps only the end of the text in which a stop string may have begun.

    A special token's name can be part of a match, but is not part of the output. So lengths count visible
    characters, back from the end of the text.
    """

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._tail = ""
        self._visible = b""  # 1 or 0 for each character of the tail

    @property
    def pending(self) -> int:
        """The length that must be held back, since it may turn out to be part of a stop string."""
        return self._visible.count(1)

    def add(self, piece: str, may_stop: bool, *, visible: bool = True) -> int | None:
        """Adds a piece. If it completes a stop string, returns the length from that string's start."""
        if not self._stops:
            return None
        text, flags = self._tail + piece, self._visible + bytes([visible]) * len(piece)
        if may_stop:
            # Only a match that ends in the new piece counts: earlier ones came before min_tokens.
            found = [text.find(stop, max(0, len(self._tail) - len(stop) + 1)) for stop in self._stops]
            if starts := [start for start in found if start >= 0]:
                return flags.count(1, min(starts))
        start = min(_possible_start(text, stop) for stop in self._stops)
        self._tail, self._visible = text[start:], flags[start:]
        return None


def _possible_start(text: str, stop: str) -> int:
    """Returns where an unfinished `stop` may have begun, or the end of the text."""
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
