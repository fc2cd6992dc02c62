"""A machine that exists only as arithmetic: known speeds, noise, drift and faults, on a clock of its own."""

import math
import random
from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cache

import optuna

from ssd_kernels.numerics import Numerics
from ssd_runtime.outputs import Output, Round, Stats
from ssd_runtime.placement import Binding, Device, Placement
from ssd_runtime.policy import Policy, Strategy
from ssd_runtime.spec import EngineSpec, ModelSource
from ssd_runtime.speculation.trace import DraftTrace
from ssd_tune.cache import PassCache
from ssd_tune.measure import Sample
from ssd_tune.measure.prompts import Prompts
from ssd_tune.search.budget import Budget
from ssd_tune.search.candidates import Candidate, Deployment, ForwardCost
from ssd_tune.search.interrupts import Interrupts
from ssd_tune.search.objective import Objective
from ssd_tune.search.passes.plan import Problem
from ssd_tune.search.passes.predict.geometric import assumed_trace
from ssd_tune.search.passes.predict.replay import Replayer
from ssd_tune.search.pipeline import measure
from ssd_tune.search.progress import Progress
from ssd_tune.search.resources import Resources
from ssd_tune.search.runner import RunFailed, TunedTiles
from ssd_tune.search.space import SearchSpace
from ssd_tune.search.study.studies import Studies

SPACE = SearchSpace(
    draft_length=(1, 2, 3, 4, 5, 6, 7, 8),
    fan_out=("uniform",),
    fan_out_budget=(4, 8, 12, 24, 48),
    tiles=("default",),
)
LOAD_SECONDS = 5.0


def make_deployment(placement, draft="draft", memory=0.2):
    """Its roofline is wrong by about a factor of two, as real ones are."""
    source = ModelSource(draft) if placement.draft != "none" else None
    spec = EngineSpec(
        ModelSource("target"), source, placement, Numerics("cpu"), Policy.always(Strategy("ar"))
    )
    spec = replace(spec, capacity=replace(spec.capacity, max_batch=16))
    cores = placement.target_cores
    target, drafting = ForwardCost(0.03 / cores**0.5, 0.006 / cores), ForwardCost(0.003, 0.0004)
    name = f"{placement} {draft}"
    return Deployment(name, spec, Binding((Device(),)), target, drafting, LOAD_SECONDS, {"host": memory})


SHARED = make_deployment(Placement("cpu", 1, 2, "shared"))
SPLIT = make_deployment(Placement("cpu", 1, 1, "cpu", 1))


@dataclass
class SimulatedRunner:
    """Passes cost a maximum over whole blocks of rows: not the cost model's smooth form."""

    stream: dict = field(default_factory=lambda: {1: 0.1, 2: 0.06})  # by the target's cores
    row: dict = field(default_factory=lambda: {1: 0.016, 2: 0.008})
    draft_stream: float = 0.006
    warnings: list = field(default_factory=list)
    acceptance: dict = field(default_factory=lambda: {"draft": 0.75})
    noise: float = 0.05
    seed: int = 0
    slowness: object = lambda seconds: 1.0
    fault: object = lambda candidate: None
    disturbance: object = lambda seconds: None
    corrupt: object = lambda candidate: False
    gap: float = 5.0
    sum_order: object = lambda candidate: "fixed"
    clock: float = 0.0
    loads: Counter = field(default_factory=Counter)
    runs: list = field(default_factory=list)
    loaded: list = field(default_factory=list)

    def __post_init__(self):
        self._random = random.Random(self.seed)

    def round_seconds(self, candidate, missed):
        cores, batch, strategy = (
            candidate.deployment.placement.target_cores,
            candidate.concurrency,
            candidate.strategy,
        )
        length = strategy.lookahead

        def draft(rows):
            return max(self.draft_stream, rows * self.draft_stream / 8) + 0.0002

        verify = max(self.stream[cores], 2 * math.ceil(batch * (length + 1) / 2) * self.row[cores]) + 0.001
        if strategy.mode != "ssd":
            return verify + length * draft(batch)
        ahead = draft(batch * (length + 1)) + length * draft(batch * strategy.branches)
        return max(verify, ahead) + missed * length * draft(1)

    def true_speed(self, candidate):
        replayed = _long_trace(self.acceptance[candidate.deployment.draft]).replay(candidate.strategy)
        seconds = self.round_seconds(candidate, 1 - replayed.hit_rate**candidate.concurrency)
        return candidate.concurrency * replayed.tokens_per_round / seconds

    def now(self):
        return self.clock

    def tune_tiles(self, deployment, job):
        self.clock += job.seconds
        return TunedTiles()

    def is_loaded(self, deployment):
        return deployment in self.loaded

    def load(self, deployment):
        if deployment not in self.loaded:
            while self.loaded and not self.fit_together([*self.loaded, deployment]):
                self.loaded.pop(0)
            self.loaded.append(deployment)
            self.loads[deployment] += 1
            self.clock += LOAD_SECONDS
            if kind := self.fault(deployment):
                self.loaded.remove(deployment)
                raise RunFailed(kind, "The load failed.", while_loading=True)

    def run(self, candidate, load):
        self.load(candidate.deployment)
        self.runs.append((candidate, load))
        if kind := self.fault(candidate):
            self.loaded.remove(candidate.deployment)
            raise RunFailed(kind, "A planted fault.")
        start = self.clock
        self.clock += (
            0.02
            + load.cold * sum(map(len, load.prompts)) * self.row[candidate.deployment.placement.target_cores]
        )
        first, luck = self.clock, math.exp(self._random.gauss(0, self.noise))
        streams = [self._rounds(candidate, prompt, load.max_tokens) for prompt in load.prompts]
        histories = [[] for _ in streams]
        for step in range(max(map(len, streams))):
            live = [index for index, stream in enumerate(streams) if step < len(stream)]
            missed = any(not streams[index][step].hit for index in live)
            seconds = self.round_seconds(replace(candidate, concurrency=len(live)), missed)
            self.clock += seconds * luck * self.slowness(self.clock)
            for index in live:
                histories[index].append(replace(streams[index][step], time=self.clock))
        tokens = [int(self.corrupt(candidate))] * load.max_tokens
        outputs = [Output("", tokens, "length", [], Stats(start, first, tuple(each))) for each in histories]
        sample = Sample.of_outputs(outputs, load.concurrency, self.clock - start, load.cold)
        seen = map(self.disturbance, [*range(math.ceil(start), math.ceil(self.clock)), self.clock])
        return replace(
            sample, disturbance=next(filter(None, seen), None), sum_order=self.sum_order(candidate)
        )

    def _rounds(self, candidate, prompt, tokens):
        ranks, strategy = self._ranks(candidate.deployment, prompt, tokens + 20), candidate.strategy
        length, position, hit, rounds = strategy.lookahead, 1, None, []
        while position < tokens:
            accepted = next((k for k in range(length) if ranks[position + k]), length)
            kept = min(accepted + 1, tokens - position)
            rounds.append(Round(0.0, kept, length, min(accepted, kept), hit))
            if strategy.mode == "ssd":
                hit = ranks[position + accepted] < strategy.fan_out_counts[accepted] + (accepted < length)
            position += kept
        return rounds

    def _ranks(self, deployment, prompt, tokens):
        ranks = _long_ranks(self.acceptance[deployment.draft])
        start = prompt[0] * 149 % (len(ranks) - tokens)
        return ranks[start : start + tokens]

    def timeline(self, candidate, load):
        return []

    def trace(self, deployment, load, outputs):
        self.clock += 2
        flat = [[-1.0, -2.0]] * load.max_tokens
        ranks = [self._ranks(deployment, prompt, load.max_tokens) for prompt in load.prompts]
        return [DraftTrace(each, flat, [0] * load.max_tokens) for each in ranks]

    def score_gap(self, candidate, load, difference):
        return self.gap

    def fit_together(self, deployments):
        return sum(deployment.memory["host"] for deployment in deployments) <= 1

    def close(self):
        self.loaded.clear()


@cache
def _long_ranks(acceptance):
    return assumed_trace(acceptance, tokens=20_000)[0].ranks


@cache
def _long_trace(acceptance):
    ranks = _long_ranks(acceptance)
    return Replayer([DraftTrace(ranks, [[0.0]] * len(ranks), [0] * len(ranks))])


def make_search(
    runner, deployments=(SHARED, SPLIT), *, seconds=300, concurrency=(1,), storage=None, space=SPACE, **fields
):
    """Returns problem and resources. `fields`: the objective's, `study_key`, `hardware` and `shared`."""
    ids = [[number] * 40 for number in range(128)]
    prompts = Prompts(ids[:96], ids[96:], [200] * 80, 128, 0.0, concurrency)
    key, hardware = fields.pop("study_key", {}), fields.pop("hardware", {"any": "simulated"})
    shared, storage = fields.pop("shared", False), storage or optuna.storages.InMemoryStorage()
    studies = Studies(storage, key, hardware, space, [each.name for each in deployments], concurrency, shared)
    trace_keys = {each.draft: [each.draft, runner.acceptance.get(each.draft)] for each in deployments}
    problem = Problem(deployments, prompts, space, Objective(**fields), key, trace_keys, runner.seed)
    budget = Budget(seconds, runner.now)
    return problem, Resources(runner, studies, budget, Progress(budget), PassCache())


def simulate(runner, *deployments, **settings):
    """Runs a search up to its freeze pass, and returns its measurements."""
    return measure(*make_search(runner, *deployments, **settings), Interrupts())


def every_candidate(deployments, concurrency=1, space=SPACE):
    return [
        Candidate(deployment, space.strategy(point, 0.75, 0.7), concurrency, "default")
        for deployment in deployments
        for point in space.points()
        if point["mode"] in deployment.modes
    ]
