"""Simulates whole configs on the workload's traffic, and tunes their scheduling by the results."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache

from ssd_tune.measure.traffic import Arrivals
from ssd_tune.results.service import Service
from ssd_tune.search.candidates import CandidateConfig
from ssd_tune.search.objective import Score
from ssd_tune.search.passes.optimize.findings import Findings
from ssd_tune.search.passes.predict.steps import Factors, Steps
from ssd_tune.simulation import Server, Work, highest_rate
from ssd_tune.workloads.simulating import SimulatedLoad

_GAIN = 1.01  # for less, a config keeps its larger budget or batch
_CURVE = (0.2, 0.6, 0.85, 1.05, 1.3)  # shares of the load that matters
_NEAR_IDLE = 0.01  # of the rate of one request after another


@dataclass(frozen=True)
class Forecast:
    """What the simulator finds for one config."""

    score: Score
    loads: Mapping[Arrivals, Service] = field(default_factory=dict)
    capacity: float | None = None
    """Requests a second, under that objective."""
    curve: Mapping[Arrivals, Service] = field(default_factory=dict)


class Forecaster:
    def __init__(self, findings: Findings, factors: Factors, requests: int) -> None:
        """Simulates about so many requests at each load, and a log's own times no further than it goes."""
        self._findings, self._factors, self._requests = findings, factors, requests
        self._problem, self._objective = findings.predictor.problem, findings.predictor.problem.objective
        self._steps = cache(lambda config: Steps(findings.predictor, config))
        self._load, self._served = cache(self._new_load), cache(self._serve)
        self.capacity = cache(self._highest)

    def service(self, config: CandidateConfig, arrivals: Arrivals) -> Service:
        batch = min(config.capacity.max_batch, arrivals.concurrency or config.capacity.max_batch)
        return self._served(config.scheduled(batch, config.capacity.prefill_chunk), arrivals)

    def scores(self, config: CandidateConfig) -> list[Score]:
        """Returns a score for each load. Under `capacity` that comes first, and the others are its limits."""
        objective, devices = self._objective, config.placement.devices
        found = [self._score_at(config, each) for each in self._problem.loads]
        if objective.kind != "capacity":
            return found
        excess = 0.0
        if not (rate := self.capacity(config)):
            excess = max(1e-9, self._score_at(config, self.near_idle(config)).excess)
        speed = rate / (devices if objective.per_device else 1)
        return [Score(speed, excess), *(Score(speed, each.excess) for each in found)]

    def score(self, config: CandidateConfig) -> Score:
        return Score.over(self.scores(config))

    def forecast(self, config: CandidateConfig, served: Sequence[Arrivals]) -> Forecast:
        """Returns the figures at the workload's loads, and at those that were `served`."""
        loads = {each: self.service(config, each) for each in (*self._problem.loads, *served)}
        capacity = self.capacity(config) if self._objective.kind == "capacity" else None
        return Forecast(self.score(config), loads, capacity)

    def curve(self, config: CandidateConfig, rate: float) -> dict[Arrivals, Service]:
        """Returns the figures at random arrivals around this rate."""
        return {
            each: self.service(config, each) for each in (Arrivals(rate=rate * share) for share in _CURVE)
        }

    def near_idle(self, config: CandidateConfig) -> Arrivals:
        return Arrivals(rate=_NEAR_IDLE * self.service(config, Arrivals(1)).requests_per_second)

    def tuned(self, config: CandidateConfig) -> CandidateConfig:
        """Returns the config with its best budget of tokens, and then its best `max_batch`."""
        space, loaded = self._problem.space, config.deployment.spec.capacity
        rate = self.capacity(config) if self._objective.kind == "capacity" else 0.0
        for name, values in space.scheduling(loaded.max_batch).items():
            ordered = [config.scheduled(**{name: each}) for each in sorted(values, reverse=True)]
            config, best = ordered[0], self._rank(ordered[0], rate)
            for each in ordered[1:]:
                missed, steady, speed = found = self._rank(each, rate)
                if (missed, steady, speed / _GAIN) > best:
                    config, best = each, found
                elif missed <= best[0] and best[1] and speed * _GAIN < best[2]:
                    break  # smaller values only get slower
        return config

    def _score_at(self, config: CandidateConfig, arrivals: Arrivals) -> Score:
        return self._objective.under_load(self.service(config, arrivals), arrivals, config.placement.devices)

    def _rank(self, config: CandidateConfig, rate: float) -> tuple[float, bool, float]:
        """Ranks by the limits, then by `_is_steady`, then by speed. Near a capacity, by the room under the
        limits, which takes one run where the capacity takes several."""
        if not rate:
            score = self.score(config)
            return -round(score.excess, 2), self._is_steady(config), score.speed
        found = [self._score_at(config, each) for each in self._problem.loads]
        service = self.service(config, Arrivals(rate=rate))
        used = self._objective.share_of_limits(service.tail_ttft or 0.0, service.tail_tpot or 0.0)
        return -round(max((each.excess for each in found), default=0.0), 2), self._is_steady(config), 1 / used

    def _is_steady(self, config: CandidateConfig) -> bool:
        """Tells whether other streams keep to the limit on time per token while the longest prompt is read.

        A request's mean over its whole answer would hide that stall.
        """
        capacity, loads = config.capacity, self._problem.loads
        batch = min(capacity.max_batch, max((each.concurrency or 2 for each in loads), default=2))
        if self._objective.tpot_ms is None or batch < 2:
            return True
        strategy, end = config.policy.at(batch), len(self._problem.prompts.longest)
        steps, streams = self._steps(config.unscheduled), batch - 1
        start = max(0, end - capacity.prompt_room(streams * (strategy.most_drafted + 1)))
        times = steps.server(config, self._factors, ()).costs
        seconds = times.step_seconds(
            Work(strategy, streams, streams * bool(strategy.lookahead), 0, ((start, end),))
        )
        if strategy.uses_draft and not config.placement.draft_is_worker:
            seconds += times.draft_prefill_seconds(start, end)
        yields = sorted(steps.rounds[strategy].tokens.values())
        slowest = yields[math.floor((len(yields) - 1) * (1 - self._objective.percentile / 100))]
        return 1000 * seconds / max(1.0, slowest) <= self._objective.tpot_ms

    def _serve(self, config: CandidateConfig, arrivals: Arrivals) -> Service:
        load, server = self._setup(config, arrivals)
        found = self._objective.service([load.run(server, arrivals.concurrency)])
        assert found  # every simulated request gets a token
        return found

    def _highest(self, config: CandidateConfig) -> float:
        load, server = self._setup(config, Arrivals(rate=1.0))
        return highest_rate(server, [*load.cached, *load.requests], self._objective.simulated_limits)

    def _setup(self, config: CandidateConfig, arrivals: Arrivals) -> tuple[SimulatedLoad, Server]:
        traffic = self._problem.prompts.traffic_at(arrivals)
        count = max(self._requests, 8 * (arrivals.concurrency or 0))
        count = min(count, len(traffic.requests)) if arrivals == Arrivals() else count
        load, prompts = self._load(arrivals == Arrivals(), count, config.capacity.page_size)
        prompts = [0] * len(load.first(arrivals.concurrency)) + prompts
        server = self._steps(config.unscheduled).server(config, self._factors, prompts)
        return load.arriving(traffic, arrivals), server

    def _new_load(self, timed: bool, count: int, page_size: int) -> tuple[SimulatedLoad, list[int]]:
        """Returns the requests, and the number of each one's prompt."""
        traffic = self._problem.prompts.traffic_at(Arrivals() if timed else Arrivals(1))
        numbers = [n if traffic.filled else traffic.request(n).text for n in range(count)]
        return SimulatedLoad.of_traffic(
            traffic, self._findings.answer_lengths(traffic, count), page_size
        ), numbers
