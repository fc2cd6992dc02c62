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
from ssd_tune.search import budget as shares
from ssd_tune.search.budget import Budget
from ssd_tune.search.objective import Objective
from ssd_tune.search.predictor import Predictor
from ssd_tune.search.replay import Replayer
from ssd_tune.search.rig import RunFailed, TileFindings
from ssd_tune.search.site import PassCost, Setup, Site
from ssd_tune.search.space import SearchSpace
from ssd_tune.search.study import Studies
from ssd_tune.search.tour import Tour
from ssd_tune.search.trace import assumed_trace
from ssd_tune.search.trace_pass import TracePass
from ssd_tune.search.trials import Trials

SPACE = SearchSpace(
    draft_length=(1, 2, 3, 4, 5, 6, 7, 8),
    fan_out=("uniform",),
    fan_out_budget=(4, 8, 12, 24, 48),
    tiles=("default",),
)
LOAD_SECONDS = 5.0


def make_site(placement, draft="draft", memory=0.2):
    """Its roofline is wrong by about a factor of two, as real ones are."""
    source = ModelSource(draft) if placement.draft != "none" else None
    spec = EngineSpec(
        ModelSource("target"), source, placement, Numerics("cpu"), Policy.always(Strategy("ar"))
    )
    spec = replace(spec, capacity=replace(spec.capacity, max_batch=16))
    cores = placement.target_cores
    target, drafting = PassCost(0.03 / cores**0.5, 0.006 / cores), PassCost(0.003, 0.0004)
    name = f"{placement} {draft}"
    return Site(name, spec, Binding((Device(),)), target, drafting, LOAD_SECONDS, {"host": memory})


SHARED = make_site(Placement("cpu", 1, 2, "shared"))
SPLIT = make_site(Placement("cpu", 1, 1, "cpu", 1))


@dataclass
class SimulatedRig:
    """Passes cost a maximum over whole blocks of rows: not the cost model's smooth form."""

    stream: dict = field(default_factory=lambda: {1: 0.1, 2: 0.06})  # by the target's cores
    row: dict = field(default_factory=lambda: {1: 0.016, 2: 0.008})
    draft_stream: float = 0.006
    warnings: list = field(default_factory=list)
    acceptance: dict = field(default_factory=lambda: {"draft": 0.75})
    noise: float = 0.05
    seed: int = 0
    slowness: object = lambda seconds: 1.0
    fault: object = lambda setup: None
    disturbance: object = lambda seconds: None
    corrupt: object = lambda setup: False
    gap: float = 5.0
    clock: float = 0.0
    loads: Counter = field(default_factory=Counter)
    runs: list = field(default_factory=list)
    loaded: list = field(default_factory=list)

    def __post_init__(self):
        self._random = random.Random(self.seed)

    def round_seconds(self, setup, missed):
        cores, batch, strategy = setup.site.placement.target_cores, setup.concurrency, setup.strategy
        length = strategy.lookahead

        def draft(rows):
            return max(self.draft_stream, rows * self.draft_stream / 8) + 0.0002

        verify = max(self.stream[cores], 2 * math.ceil(batch * (length + 1) / 2) * self.row[cores]) + 0.001
        if strategy.mode != "ssd":
            return verify + length * draft(batch)
        ahead = draft(batch * (length + 1)) + length * draft(batch * strategy.branches)
        return max(verify, ahead) + missed * length * draft(1)

    def true_speed(self, setup):
        replayed = _long_trace(self.acceptance[setup.site.draft]).replay(setup.strategy)
        seconds = self.round_seconds(setup, 1 - replayed.hit_rate**setup.concurrency)
        return setup.concurrency * replayed.tokens_per_round / seconds

    def now(self):
        return self.clock

    def tune_tiles(self, site, seconds):
        self.clock += seconds
        return TileFindings()

    def holds(self, site):
        return site in self.loaded

    def load(self, site):
        if site not in self.loaded:
            while self.loaded and not self.fit_together([*self.loaded, site]):
                self.loaded.pop(0)
            self.loaded.append(site)
            self.loads[site] += 1
            self.clock += LOAD_SECONDS
            if kind := self.fault(site):
                self.loaded.remove(site)
                raise RunFailed(kind, "The load failed.", while_loading=True)

    def run(self, setup, load):
        self.load(setup.site)
        self.runs.append((setup, load))
        if kind := self.fault(setup):
            self.loaded.remove(setup.site)
            raise RunFailed(kind, "A planted fault.")
        start = self.clock
        self.clock += (
            0.02 + load.cold * sum(map(len, load.prompts)) * self.row[setup.site.placement.target_cores]
        )
        first, luck = self.clock, math.exp(self._random.gauss(0, self.noise))
        streams = [self._rounds(setup, prompt, load.max_tokens) for prompt in load.prompts]
        histories = [[] for _ in streams]
        for step in range(max(map(len, streams))):
            live = [index for index, stream in enumerate(streams) if step < len(stream)]
            missed = any(not streams[index][step].hit for index in live)
            seconds = self.round_seconds(replace(setup, concurrency=len(live)), missed)
            self.clock += seconds * luck * self.slowness(self.clock)
            for index in live:
                histories[index].append(replace(streams[index][step], time=self.clock))
        tokens = [int(self.corrupt(setup))] * load.max_tokens
        outputs = [Output("", tokens, "length", [], Stats(start, first, tuple(each))) for each in histories]
        sample = Sample.of_outputs(outputs, load.concurrency, self.clock - start, load.cold)
        seen = map(self.disturbance, [*range(math.ceil(start), math.ceil(self.clock)), self.clock])
        return replace(sample, disturbance=next(filter(None, seen), None))

    def _rounds(self, setup, prompt, tokens):
        ranks, strategy = self._ranks(setup.site, prompt, tokens + 20), setup.strategy
        length, position, hit, rounds = strategy.lookahead, 1, None, []
        while position < tokens:
            accepted = next((k for k in range(length) if ranks[position + k]), length)
            kept = min(accepted + 1, tokens - position)
            rounds.append(Round(0.0, kept, length, min(accepted, kept), hit))
            if strategy.mode == "ssd":
                hit = ranks[position + accepted] < strategy.fan_out_counts[accepted] + (accepted < length)
            position += kept
        return rounds

    def _ranks(self, site, prompt, tokens):
        ranks = _long_ranks(self.acceptance[site.draft])
        start = prompt[0] * 149 % (len(ranks) - tokens)
        return ranks[start : start + tokens]

    def timeline(self, setup, load):
        return []

    def trace(self, site, load, outputs):
        self.clock += 2
        flat = [[-1.0, -2.0]] * load.max_tokens
        ranks = [self._ranks(site, prompt, load.max_tokens) for prompt in load.prompts]
        return [DraftTrace(each, flat, [0] * load.max_tokens) for each in ranks]

    def margin(self, site, load, index, common, rivals):
        return self.gap

    def fit_together(self, sites):
        return sum(site.memory["host"] for site in sites) <= 1

    def close(self):
        self.loaded.clear()


@cache
def _long_ranks(acceptance):
    return assumed_trace(acceptance, tokens=20_000)[0].ranks


@cache
def _long_trace(acceptance):
    ranks = _long_ranks(acceptance)
    return Replayer([DraftTrace(ranks, [[0.0]] * len(ranks), [0] * len(ranks))])


def make_tour(
    rig, sites=(SHARED, SPLIT), *, seconds=300, concurrency=(1,), storage=None, space=SPACE, **fields
):
    """`fields` are the objective's, `question`, `hardware` and `shared`."""
    ids = [[number] * 40 for number in range(128)]
    prompts = Prompts(ids[:96], ids[96:], [200] * 80, 128, 0.0, concurrency)
    hardware, names = fields.pop("hardware", {"any": "simulated"}), [site.name for site in sites]
    shared, storage = fields.pop("shared", False), storage or optuna.storages.InMemoryStorage()
    studies = Studies(storage, fields.pop("question", {}), hardware, space, names, concurrency, shared)
    budget = Budget(seconds, rig.now)
    trials = Trials(rig, studies, Predictor(0.0), prompts, budget)
    keys = {site.draft: [site.draft, rig.acceptance.get(site.draft)] for site in sites}
    trace_pass = TracePass(rig, prompts, PassCache(), keys, shares.TRACE * seconds)
    return Tour(trials, sites, space, Objective(**fields), budget, trace_pass, seed=rig.seed)


def every_setup(sites, concurrency=1, space=SPACE):
    return [
        Setup(site, space.strategy(point, 0.75, 0.7), concurrency, "default")
        for site in sites
        for point in space.points()
        if point["mode"] in site.modes
    ]
