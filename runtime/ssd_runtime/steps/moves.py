"""Moves the KV of a tree's accepted path from its scratch slots into the request's pages."""

from collections.abc import Sequence

from ssd_runtime.models.forward import Model
from ssd_runtime.policy import MAX_DRAFT_LENGTH
from ssd_runtime.spec import Capacity
from ssd_runtime.steps.inputs import InputBuffer
from ssd_runtime.steps.places import FORK, POSITION, SLOTS
from ssd_runtime.steps.segment import Segment

Move = tuple[int, int]
"""From a slot, to a slot."""


def path_moves(segment: Segment, last_row: int, page_size: int) -> list[Move]:
    """Returns the moves for the path that ends at this row. The trunk needs none."""
    if segment.places is None:
        return []
    place = segment.places[last_row].tolist()
    pages = (divmod(position, page_size) for position in range(place[FORK], place[POSITION] + 1))
    slots = [segment.block_table[page] * page_size + offset for page, offset in pages]
    return list(zip(place[SLOTS:], slots, strict=False))


class MoveStep:
    def __init__(self, model: Model, capacity: Capacity) -> None:
        self._model, most = model, (capacity.max_batch * MAX_DRAFT_LENGTH,)
        self._inputs = InputBuffer(model.backend, sources=most, destinations=most)
        self.fill([])
        self.replay = model.backend.capture(self._run)

    def fill(self, moves: Sequence[Move]) -> None:
        sources, destinations = self._inputs.host.values()
        sources.fill(-1)
        if moves:
            sources[: len(moves)], destinations[: len(moves)] = zip(*moves, strict=True)
        self._inputs.upload()

    def _run(self) -> None:
        cache = self._model.cache
        self._model.backend.copy_slots(cache.planes, cache.history, *self._inputs.device.values())
