"""Short ways to drive an engine."""

import time

from ssd_runtime import SamplingParams
from ssd_runtime.policy import Policy, Strategy

AR, SD, SSD = Strategy("ar"), Strategy("sd", 4), Strategy("ssd", 4)


def under(engine, strategy):
    """The engine with this strategy or policy, and nothing cached."""
    engine.reconfigure(strategy if isinstance(strategy, Policy) else Policy.always(strategy))
    engine.clear_prefix_cache()
    return engine


def exactly(tokens, **settings):
    return SamplingParams(**{"max_tokens": tokens, "ignore_eos": True, "temperature": 0, **settings})


def ids(outputs):
    return [output.token_ids for output in outputs]


def eventually(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
