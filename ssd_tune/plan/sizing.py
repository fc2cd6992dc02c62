"""The fewest machines that serve a load within its limits, by simulating one replica's share of it."""

import math
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from itertools import cycle, islice
from statistics import fmean

from ssd_runtime.models.config import ModelConfig
from ssd_tune.measure.traffic import Arrivals, Traffic
from ssd_tune.plan.figures import Figures
from ssd_tune.plan.lengths import Lengths
from ssd_tune.plan.planner import Plan
from ssd_tune.plan.replica import Replica
from ssd_tune.plan.size import Size
from ssd_tune.simulation import Limits, Request, Run, poisson, simulate
from ssd_tune.simulation.limits import bisect_rate
from ssd_tune.workloads.simulating import SimulatedLoad

MOST_BATCH = 128
MOST_LOAD = 0.9
"""Of a full replica's rate. Above it a queue grows too slowly for a short simulation to show."""
COUNTED_REQUESTS = 300
_REPEATS = 20  # of few distinct requests, in a closed loop, where nothing is random
_MOST_DOUBLINGS = 8
_PRECISION = 0.04


def size_deployments(
    plan: Plan,
    models: tuple[ModelConfig, ModelConfig | None],
    figures: Figures,
    loads: Mapping[Arrivals, Traffic],
    limits: Limits,
    max_batch: int = MOST_BATCH,
    with_highest_rate: bool = False,
) -> list[Size]:
    """Returns a deployment for each load, or none at all if the devices have no figures."""
    sizers = {id(traffic): _Sizer(traffic, limits) for traffic in loads.values()}

    @cache
    def replicas(lengths: Lengths, batch: int) -> list[Replica]:
        found = (Replica.on(option, plan, models, figures, lengths, batch) for option in plan.options)
        return [each for each in found if each]

    sizes = []
    for arrivals, traffic in loads.items():
        sizer = sizers[id(traffic)]
        if candidates := replicas(sizer.lengths, min(max_batch, arrivals.concurrency or max_batch)):
            sizes.append(sizer.size(candidates, arrivals, with_highest_rate))
    return sizes


class _Sizer:
    def __init__(self, traffic: Traffic, limits: Limits) -> None:
        """For a log's own times, `traffic` must be in their order."""
        self._traffic, self._limits, self.lengths = traffic, limits, Lengths.of(traffic)
        self._sample, self._closed_loop = cache(self._sample_of), cache(self._run_closed_loop)
        self._run = cache(self._run_share)
        self._failed_rates: dict[Replica, float] = {}  # the lowest for one replica, under random arrivals

    def size(self, replicas: Sequence[Replica], arrivals: Arrivals, with_highest_rate: bool) -> Size:
        """Returns the fewest machines, then devices. If none meets the limits, the nearest, when idle."""
        best: tuple[tuple[int, int], float, Replica, int] | None = None
        for replica in sorted(replicas, key=lambda each: _cost(each, self._least(each, arrivals))):
            if count := self._fewest(replica, arrivals, best[0] if best else None):
                found = _cost(replica, count), self._run(replica, arrivals, count).tpot(), replica, count
                best = found if best is None or found[:2] < best[:2] else best
        if best is None:
            nearest = min(replicas, key=lambda each: self._excess(self._closed_loop(each, 1)))
            return self._latencies(nearest, arrivals, self._closed_loop(nearest, 1), 1, limits_met=False)
        replica, count = best[2:]
        run, placement = self._run(replica, arrivals, count), replica.option.placement
        rate = arrivals.concurrency / _mean_seconds(run) if arrivals.concurrency else self._rate(arrivals)
        own_rate = rate / count if arrivals.concurrency or arrivals.rate else run.requests_per_second
        return replace(
            self._latencies(replica, arrivals, run, own_rate * _mean_seconds(run), limits_met=True),
            replicas=count,
            gpus=count * placement.gpus,
            cores=count * placement.cores,
            machines=best[0][0],
            requests_per_second=rate,
            tokens_per_second=rate * fmean(each.tokens for each in run.requests),
            goodput=rate * self._limits.goodput(run) / run.requests_per_second,
            highest_rate=self._highest_rate(replica, rate, count)
            if with_highest_rate and arrivals.rate
            else None,
        )

    def _least(self, replica: Replica, arrivals: Arrivals) -> int:
        """Returns a count of replicas that is too few, or just enough."""
        if arrivals.concurrency:
            return math.ceil(arrivals.concurrency / replica.server.capacity.max_batch)
        return max(1, math.ceil(self._rate(arrivals) * replica.least_seconds))

    def _fewest(self, replica: Replica, arrivals: Arrivals, to_beat: tuple[int, int] | None) -> int | None:
        low = high = self._least(replica, arrivals)
        if to_beat:
            most = to_beat[0] * replica.per_machine
            high = bisect_left(range(1, most + 1), True, key=lambda count: _cost(replica, count) > to_beat)
            high = min(high, arrivals.concurrency or high)
            if high < low or not self._holds(replica, arrivals, high):
                return None
        else:
            if not self._limits.hold(self._closed_loop(replica, 1)):
                return None
            if not arrivals.concurrency:
                low = high = math.ceil(self._rate(arrivals) / self._most_rate(replica))
            for _ in range(_MOST_DOUBLINGS):
                if self._holds(replica, arrivals, high):
                    break
                low, high = high + 1, min(2 * high, arrivals.concurrency or 2 * high)
            else:
                return None
        while high - low > _PRECISION * high:
            middle = (low + high) // 2
            low, high = (low, middle) if self._holds(replica, arrivals, middle) else (middle + 1, high)
        return high

    def _highest_rate(self, replica: Replica, rate: float, count: int) -> float:
        def holds(rate: float) -> bool:
            return self._holds(replica, Arrivals(rate=rate), count)

        most = count * self._most_rate(replica)
        return most if holds(most) else bisect_rate(holds, rate, most, _PRECISION)

    def _holds(self, replica: Replica, arrivals: Arrivals, count: int) -> bool:
        share = (arrivals.rate or 0) / count
        if share >= self._failed_rates.get(replica, math.inf):
            return False
        if not self._limits.hold(self._run(replica, arrivals, count)):
            if share:
                self._failed_rates[replica] = share
            return False
        return bool(arrivals.concurrency) or self._rate(arrivals) <= count * self._most_rate(replica)

    def _most_rate(self, replica: Replica) -> float:
        clients = replica.server.capacity.max_batch
        return MOST_LOAD * clients / _mean_seconds(self._closed_loop(replica, clients))

    def _rate(self, arrivals: Arrivals) -> float:
        return arrivals.rate or (len(self._traffic.requests) - 1) / self._traffic.requests[-1].time

    def _run_share(self, replica: Replica, arrivals: Arrivals, count: int) -> Run:
        """Runs one of `count` replicas. The requests that fill and drain its batch are not counted."""
        if arrivals.concurrency:
            return self._closed_loop(replica, math.ceil(arrivals.concurrency / count))
        edge = replica.server.capacity.max_batch
        if arrivals.rate:
            requests = poisson(self._sample(COUNTED_REQUESTS + 2 * edge), arrivals.rate / count)
            return Run(simulate(replica.server, requests).requests[edge:-edge])
        rows = self._traffic.requests
        span = min(len(rows), count * (COUNTED_REQUESTS + 2 * edge))
        busiest = min(range(len(rows) - span + 1), key=lambda at: rows[at + span - 1].time - rows[at].time)
        own = replace(self._traffic, requests=rows[busiest : busiest + span : count])
        pairs = zip(self._requests(own, len(own.requests)), own.requests, strict=True)
        return simulate(replica.server, [request._replace(arrival=row.time) for request, row in pairs])

    def _run_closed_loop(self, replica: Replica, clients: int) -> Run:
        counted = min(COUNTED_REQUESTS, max(clients, _REPEATS * len(self._traffic.requests)))
        requests = list(self._sample(counted + 2 * clients))
        for n, each in enumerate(requests[:clients]):  # so that the clients do not all end together
            requests[n] = each._replace(answer=math.ceil(each.answer * (n + 1) / clients))
        return Run(simulate(replica.server, requests, clients).requests[clients:-clients])

    def _sample_of(self, count: int) -> Sequence[Request]:
        """Returns requests from all over the traffic, unless that would part those that share a prefix."""
        rows = self._traffic.requests
        step = 1 if self._traffic.shared else max(1, len(rows) // count)
        return self._requests(replace(self._traffic, requests=rows[::step]), count)

    def _requests(self, traffic: Traffic, count: int) -> Sequence[Request]:
        """Returns the first requests. One that is repeated keeps its lengths and only its common prefix."""
        rows = list(islice(cycle(traffic.requests), count))
        load = SimulatedLoad.of_traffic(traffic, [each.max_tokens for each in rows], self.lengths.page_size)
        return [
            each._replace(prompt=row.prompt_tokens) for each, row in zip(load.requests, rows, strict=True)
        ]

    def _excess(self, run: Run) -> float:
        limits = self._limits
        pairs = (run.ttft(limits.percentile), limits.ttft), (run.tpot(limits.percentile), limits.tpot)
        return max(seconds / (limit or math.inf) for seconds, limit in pairs)

    def _latencies(
        self, replica: Replica, arrivals: Arrivals, run: Run, in_flight: float, limits_met: bool
    ) -> Size:
        capacity, policy, tail = replica.server.capacity, replica.server.policy, self._limits.percentile
        strategy = policy.at(max(1, round(in_flight)))
        return Size(
            arrivals=arrivals,
            limits_met=limits_met,
            placement=replica.option.placement,
            max_batch=capacity.max_batch,
            kv_tokens=capacity.kv_slots,
            policy=policy,
            in_flight=in_flight,
            mode=strategy.mode,
            draft_length=strategy.lookahead,
            ttft_ms=1000 * run.ttft(),
            tpot_ms=1000 * run.tpot(),
            tail_ttft_ms=1000 * run.ttft(tail),
            tail_tpot_ms=1000 * run.tpot(tail),
            simulated_requests=len(run.requests),
        )


def _cost(replica: Replica, count: int) -> tuple[int, int]:
    """Returns the machines, and the GPUs or else the cores."""
    placement = replica.option.placement
    return math.ceil(count / replica.per_machine), count * placement.devices


def _mean_seconds(run: Run) -> float:
    return fmean(each.end - each.arrival for each in run.requests)
