"""The queries that the draft answers, and the messages that carry them to and from its worker.

A proposal's q takes megabytes, so it lies in shared memory, and the message says where.
"""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

from torch import Tensor

from ssd_runtime.speculation.proposer import Proposal
from ssd_runtime.steps.copying import copy_rows
from ssd_runtime.steps.segment import Segment

SpeculationCache = dict[int, dict[tuple[int, int], int]]
"""Request -> (last accepted node, bonus) -> the number of the branch that was drafted for it."""


@dataclass(frozen=True, slots=True)
class Query:
    """Asks for one request's next proposal."""

    request: int
    segment: Segment
    """The tokens that the draft has no KV for. The last is the previous round's bonus."""
    accepted: int | None = None
    """The previous round's last accepted node, if SSD drafted branches for that round."""
    wants_q: bool = False
    ngram: Sequence[int] = ()
    """The `ngram` fallback's tokens, found in the engine's process, which holds the text."""
    imposed_hit: bool | None = None
    """Under imposed acceptance, whether the cache is to hit, with any of this request's branches."""


class DraftMessage(IntEnum):
    LOAD = 0  # JSON [spec, device, options, buffer sizes, the shared q's descriptor] -> READY
    CONFIGURE = 1  # JSON [policy, tiles] -> READY
    PREFILL = 2  # a segment -> PROGRESS, which the engine does not wait for
    DRAFT = 3  # the index of a policy entry, then two parts per query -> PROPOSALS
    RECORD = 4  # JSON: whether to record spans from now on -> RECORD, with those recorded so far
    READY = 5  # JSON: the shared q's shape
    PROGRESS = 6
    PROPOSALS = 7  # one part per proposal


def _optional(value: int | None) -> int:
    return -1 if value is None else value


def encode_query(query: Query) -> tuple[bytes, bytes]:
    words = [query.request, _optional(query.accepted), query.wants_q, _optional(query.imposed_hit)]
    return array("q", [*words, *query.ngram]).tobytes(), query.segment.to_bytes()


def decode_query(head: bytes, segment: bytes) -> Query:
    request, accepted, wants_q, hit, *ngram = array("q", head)
    outcome, imposed_hit = None if accepted < 0 else accepted, None if hit < 0 else bool(hit)
    return Query(request, Segment.from_bytes(segment), outcome, bool(wants_q), ngram, imposed_hit)


def encode_proposals(proposals: Sequence[Proposal], shared_q: Tensor) -> list[bytes]:
    """Copies each q into the next rows of `shared_q`. From a GPU, wait for the copies before sending."""
    parts, row = [], 0
    for each in proposals:
        head = _optional(each.hit), -1 if each.q is None else row, len(each.tokens)
        parts.append(array("i", [*head, *each.tokens, *each.tree]).tobytes())
        if each.q is not None:
            copy_rows(shared_q[row : row + len(each.tokens)], each.q)
            row += len(each.tokens)
    return parts


def decode_proposal(part: bytes, shared_q: Tensor) -> Proposal:
    """Returns the proposal. Its q is a view, which the worker overwrites when it gets the next DRAFT."""
    hit, row, count, *words = array("i", part)
    q = None if row < 0 else shared_q[row : row + count]
    return Proposal(words[:count], None if hit < 0 else bool(hit), q, words[count:])
