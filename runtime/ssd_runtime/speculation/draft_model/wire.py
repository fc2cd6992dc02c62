"""The queries that the draft answers, and the messages that carry them to and from its worker."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

import torch

from ssd_runtime.speculation.proposer import Proposal
from ssd_runtime.steps.segment import Segment

QUERY_TOKENS = 2
"""The most tokens that a query carries: the last one drafted, if it was accepted, and the bonus."""


@dataclass(frozen=True, slots=True)
class Query:
    """Asks for one request's next proposal."""

    request: int
    segment: Segment
    """The tokens that the draft has no KV for. The last is the previous round's bonus."""
    accepted: int | None = None
    """The tokens that the previous round accepted, if SSD drafted branches for that round."""
    wants_q: bool = False
    ngram: Sequence[int] = ()
    """The `ngram` fallback's tokens, found in the engine's process, which holds the text."""
    imposed_hit: bool | None = None
    """Under imposed acceptance, whether the cache is to hit, with any of this request's branches."""


class DraftMessage(IntEnum):
    LOAD = 0  # JSON [spec, device, options, buffer sizes] -> READY
    CONFIGURE = 1  # JSON [policy, tiles] -> READY
    PREFILL = 2  # a segment -> PROGRESS, which the engine does not wait for
    DRAFT = 3  # the index of a policy entry, then two parts per query -> PROPOSALS
    RECORD = 4  # JSON: whether to record spans from now on -> RECORD, with those recorded so far
    READY = 5
    PROGRESS = 6
    PROPOSALS = 7  # two parts per proposal


def _optional(value: int | None) -> int:
    return -1 if value is None else value


def encode_query(query: Query) -> tuple[bytes, bytes]:
    words = [query.request, _optional(query.accepted), query.wants_q, _optional(query.imposed_hit)]
    return array("q", [*words, *query.ngram]).tobytes(), query.segment.to_bytes()


def decode_query(head: bytes, segment: bytes) -> Query:
    request, accepted, wants_q, hit, *ngram = array("q", head)
    outcome, imposed_hit = None if accepted < 0 else accepted, None if hit < 0 else bool(hit)
    return Query(request, Segment.from_bytes(segment), outcome, bool(wants_q), ngram, imposed_hit)


def encode_proposal(proposal: Proposal) -> tuple[bytes, bytes]:
    q = b"" if proposal.q is None else proposal.q.cpu().numpy().tobytes()
    return array("i", [_optional(proposal.hit), *proposal.tokens]).tobytes(), q


def decode_proposal(head: bytes, q: bytes) -> Proposal:
    hit, *tokens = array("i", head)
    matrix = torch.frombuffer(bytearray(q), dtype=torch.float32).view(len(tokens), -1) if q else None
    return Proposal(tokens, None if hit < 0 else bool(hit), matrix)
