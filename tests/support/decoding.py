"""Short ways to drive an engine."""

import time
from dataclasses import replace
from itertools import cycle

from ssd_runtime import SamplingParams
from ssd_runtime.policy import Policy, Strategy
from ssd_runtime.speculation.draft_model.client import RemoteDraft

AR, SD, SSD = Strategy("ar"), Strategy("sd", 4), Strategy("ssd", 4)
TREE, SSD_TREE = (Strategy(mode, 4, tree_nodes=9) for mode in ("sd", "ssd"))
UNSURE = Strategy("sd", 8, min_confidence=0.3)
LOOKUP = Strategy("sd", 8, proposer="lookup")
BOTH = Strategy("ssd", 6, proposer="both", min_confidence=0.2)
VARYING = [TREE, SSD_TREE, UNSURE, LOOKUP, BOTH]


def under(engine, strategy):
    """The engine with this strategy or policy, and nothing cached."""
    engine.reconfigure(strategy if isinstance(strategy, Policy) else Policy.always(strategy))
    engine.clear_prefix_cache()
    return engine


def exactly(tokens, **settings):
    return SamplingParams(**{"max_tokens": tokens, "ignore_eos": True, "temperature": 0, **settings})


def label(strategy):
    return strategy.label


def ids(outputs):
    return [output.token_ids for output in outputs]


def shortened(proposal, length):
    q = None if proposal.q is None else proposal.q[:length]
    return replace(proposal, tokens=proposal.tokens[:length], q=q, tree=proposal.tree[:length])


def cut_proposals(monkeypatch, lengths):
    """Cuts the draft worker's proposals to each of these lengths in turn."""
    draft, lengths = RemoteDraft.draft, cycle(lengths)

    def cut(self, queries, strategy):
        return [shortened(proposal, next(lengths)) for proposal in draft(self, queries, strategy)]

    monkeypatch.setattr(RemoteDraft, "draft", cut)


def eventually(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)


def random_tiles(backend, shapes, rng):
    table = {}
    for shape in shapes.calls:
        choices = backend.tile_choices(shape)
        assert choices
        for rows in (1, 5, 16, 128):
            tiles = ({name: rng.choice(list(values)) for name, values in choices.items()} for _ in range(999))
            valid = next(tile for tile in tiles if not backend.tile_problem(shape, rows, tile))
            table.setdefault(shape.key, {})[rows] = valid
    return table
