"""Keeps several engines loaded while memory allows."""

from collections import Counter
from collections.abc import Callable, Collection, Hashable, Mapping
from typing import Generic, TypeVar

from ssd_runtime.hardware.binding import Assignment
from ssd_runtime.hardware.defaults import spec_needs
from ssd_runtime.hardware.memory import usable
from ssd_runtime.spec import EngineSpec

Key = TypeVar("Key", bound=Hashable)
Loaded = TypeVar("Loaded")


def memory_shares(spec: EngineSpec, assignment: Assignment) -> dict[str, float]:
    """Returns the share that the spec's engine takes of each memory that it uses."""
    uses = assignment.uses(spec_needs(spec))
    return {use.where: use.footprint.total(spec.capacity.kv_pages) / usable(use.free) for use in uses}


class EnginePool(Generic[Key, Loaded]):
    """Starts an engine on its first use, and stops the least recently used ones to make room."""

    def __init__(
        self,
        shares: Callable[[Key], Mapping[str, float]],
        start: Callable[[Key], Loaded],
        stop: Callable[[Loaded], None],
    ) -> None:
        self._shares, self._start, self._stop = shares, start, stop
        self.loaded: dict[Key, Loaded] = {}
        """The least recently used first."""

    def get(self, key: Key) -> Loaded:
        while not self.fit_together({*self.loaded, key}):
            self.drop(next(iter(self.loaded)))
        self.loaded[key] = self.loaded.pop(key) if key in self.loaded else self._start(key)
        return self.loaded[key]

    def fit_together(self, keys: Collection[Key]) -> bool:
        used: Counter[str] = Counter()
        for key in keys:
            used.update(self._shares(key))
        return len(keys) < 2 or max(used.values(), default=0) <= 1

    def drop(self, key: Key) -> None:
        self._stop(self.loaded.pop(key))

    def close(self) -> None:
        for key in list(self.loaded):
            self.drop(key)
