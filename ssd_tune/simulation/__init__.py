"""Runs the engine's own scheduler against a model of times, for more requests than could be measured.

    class Model:  # a `Costs`
        def step_seconds(self, work): ...  # the draft's proposals and the target's one pass
        def draft_prefill_seconds(self, start, end): ...
        def round_tokens(self, strategy, request): ...

    server = Server(capacity, policy, Model(), draft_worker=placement.draft_is_worker)
    requests = [Request(len(ids), 128, prefix=page_keys(ids, capacity.page_size)) for ids in prompts]

    run = simulate(server, poisson(requests, rate=2))  # or with each request's own `arrival`
    run = simulate(server, requests, clients=4)  # a closed loop
    run.requests[0].ttft, run.requests[0].tpot, run.ttft(95), run.tpot(95), run.tokens_per_second

    limits = Limits(ttft=3.0, tpot=0.15, percentile=95)
    limits.hold(run), limits.goodput(run)
    highest_rate(server, poisson(requests, rate=1), limits)

Times are in seconds. The prefix cache starts empty, so put first the requests that would have warmed it.
A request that is repeated finds its whole prompt cached, unless its `prefix` is cut to the part that others
share. For a system prompt of n tokens and no text, give `prefix=range(n // page_size)`.
"""

from ssd_tune.simulation.limits import Limits, highest_rate
from ssd_tune.simulation.model import Costs, Server, Work
from ssd_tune.simulation.results import Run, Served
from ssd_tune.simulation.simulator import simulate
from ssd_tune.simulation.traffic import Request, at_rate, page_keys, poisson

__all__ = [
    "Costs",
    "Limits",
    "Request",
    "Run",
    "Served",
    "Server",
    "Work",
    "at_rate",
    "highest_rate",
    "page_keys",
    "poisson",
    "simulate",
]
