"""A `TrialRunner` for a simulated machine, with hooks that plant faults."""

import math
from collections import Counter
from dataclasses import dataclass, field, replace

from ssd_runtime.spec import Tiles
from ssd_tune.measure import Interval, Sample
from ssd_tune.measure.quality import Quality
from ssd_tune.measure.steps import merged
from ssd_tune.results.search_record import TileGain
from ssd_tune.search.candidates import CandidateConfig
from ssd_tune.search.runner import RunFailed, TunedTiles

from .engine import SimulatedEngine
from .host import Host
from .machines import Machine
from .text import Answer, draft_of
from .timing import SHAPE, RoundTimer, table_of

_JOB_SECONDS = 0.004  # a message to the trial worker and its reply
_TRACE_ROWS = 32
_TO_SEE_NO_GAIN = 0.1  # of the time to tune a row count


@dataclass
class SimulatedRunner:
    machine: Machine
    seed: int = 0
    fault: object = lambda candidate_or_deployment: None
    """Gives the kind of failure that a run or a load meets."""
    corrupt: object = lambda candidate: False
    sum_order: object = lambda candidate: "fixed"
    gap: float = 5.0
    disturbance: object = lambda seconds: None
    slowness: object = lambda seconds: 1.0
    """A factor on every pass, on top of the machine's own noise. True speeds leave it out."""
    warnings: list = field(default_factory=list)
    clock: float = 0.0
    loads: Counter = field(default_factory=Counter)
    runs: list = field(default_factory=list)
    served: list = field(default_factory=list)
    compared: list = field(default_factory=list)
    loaded: list = field(default_factory=list)
    """The least recently used first."""

    def __post_init__(self):
        self.host = Host(self.machine.noise, self.seed)
        self._engines, self._tiles, self._tuning, self._compiled = {}, {}, {}, set()

    def now(self):
        return self.clock

    def conditions(self):
        return self.host.at(self.clock)

    def spend(self, seconds):
        self.clock += seconds * self.host.jitter() * self.slowness(self.clock)

    def tiles(self, deployment, name):
        return self._tiles.get(deployment, TunedTiles()).named(name)

    def tune_tiles(self, deployment, job):
        if job.inherited:
            sets = {"tuned": job.inherited, "runner_up": job.inherited}
            self._tiles[deployment] = TunedTiles(sets, cached=True)
            return self._tiles[deployment]
        timing = self.machine.timings[deployment]
        asked = [("target", timing.target, rows) for rows in job.target_rows]
        asked += [("draft", timing.draft, rows) for rows in job.draft_rows if timing.draft]
        # As in the pass cache, a model that was tuned on these devices for these rows is not tuned again.
        needs = {each: self._tuning_seconds(*each) for each in asked if each not in self._tuning}
        share = max(0.0, min(1.0, job.seconds / sum(needs.values()))) if needs else 0.0
        self.clock += _JOB_SECONDS + share * sum(needs.values())
        for model, passes, rows in needs:
            gain = passes.possible_gain(rows) * math.sqrt(share)
            self._tuning[model, passes, rows] = gain if gain >= 0.01 else 0.0

        def tiles(worth):
            found = [(each[0], each[2], worth * self._tuning[each]) for each in asked]
            return Tiles(
                *(table_of({r: g for m, r, g in found if m == model}) for model in ("target", "draft"))
            )

        gains = tuple(
            TileGain(
                model,
                SHAPE,
                rows,
                passes.plain(rows),
                passes.plain(rows) * (1 - self._tuning[model, passes, rows]),
            )
            for model, passes, rows in asked
        )
        self._tiles[deployment] = TunedTiles(
            {"tuned": tiles(1.0), "runner_up": tiles(0.6)}, gains, cached=not needs
        )
        return self._tiles[deployment]

    def _tuning_seconds(self, model, passes, rows):
        seconds = self.machine.overheads.tune_row_count / (1 if model == "target" else 3)
        return seconds if passes.possible_gain(rows) else _TO_SEE_NO_GAIN * seconds

    def is_loaded(self, deployment):
        return deployment in self.loaded

    def load(self, deployment):
        if deployment in self.loaded:
            self.loaded.append(self.loaded.pop(self.loaded.index(deployment)))
            return
        while not self.fit_together([*self.loaded, deployment]):
            self.loaded.pop(0)
        overheads, ranks = self.machine.overheads, deployment.placement.ranks
        self.loads[deployment] += 1
        self.spend(overheads.load + (ranks not in self._compiled) * overheads.compile)
        self._compiled.add(ranks)
        if kind := self.fault(deployment):
            raise RunFailed(kind, "The load failed.", while_loading=True)
        self.loaded.append(deployment)
        self._engines[deployment] = SimulatedEngine(deployment.spec.capacity, self)

    def run(self, candidate, load):
        self.load(candidate.deployment)
        self.runs.append((candidate, load))
        return self._run(CandidateConfig.of(candidate), load)

    def serve(self, config, load):
        self.load(config.deployment)
        self.served.append((config, load))
        return replace(self._run(config, load), open_loop=bool(load.times))

    def _run(self, config, load):
        deployment, candidate = config.deployment, config.nearest(load.concurrency)
        if kind := self.fault(candidate):
            self.loaded.remove(deployment)
            raise RunFailed(kind, "A planted fault.")
        engine, tiles = self._engines[deployment], self.tiles(deployment, config.tiles)
        captures = (
            engine.capture_seconds(c.strategy, tiles, self.machine.overheads) for c in config.candidates
        )
        self.spend(_JOB_SECONDS + sum(captures))
        start, timer = self.clock, RoundTimer(self.machine.timings[deployment], deployment, tiles)
        outputs = engine.run(config.policy, config.capacity, timer, self.draft_in(deployment), load)
        if self.corrupt(candidate):
            outputs = [replace(each, token_ids=[token + 1 for token in each.token_ids]) for each in outputs]
        planted = map(self.disturbance, [*range(math.ceil(start), math.ceil(self.clock)), self.clock])
        return replace(
            Sample.of_outputs(outputs, load.concurrency, self.clock - start, load.cold),
            disturbance=next(filter(None, planted), None) or self.host.disturbance(start, self.clock),
            sum_order=self.sum_order(candidate),
            steps=merged(engine.steps) if load.cold else (),
        )

    def timeline(self, candidate, load):
        """Takes the time of a run, but records no spans."""
        self.run(candidate, load)
        return []

    def trace(self, deployment, load, answers):
        timer, traces = RoundTimer(self.machine.timings[deployment], deployment), []
        self.spend(self.machine.overheads.load_draft)
        for index, (prompt, tokens) in enumerate(zip(load.prompts, answers, strict=True)):
            passes = math.ceil((len(prompt) - 1) / _TRACE_ROWS) + math.ceil(len(tokens) / _TRACE_ROWS)
            ranking = 0.0003 * len(tokens)  # NumPy sorts each token's scores on the host
            self.spend(passes * timer.draft(_TRACE_ROWS, len(prompt), self.conditions()) + ranking)
            if tokens:
                traces.append(self.draft_in(deployment).trace(Answer.to(load, index), len(tokens)))
        return traces

    def score_gap(self, candidate, load, difference):
        return self.gap

    def quality(self, deployment, prompts, answers, seconds):
        """Reads the model twice with no capture, and runs each row on one rank, rounded and in floats."""
        self.close()
        if kind := self.fault("quality"):
            raise RunFailed(kind, "A planted fault.")
        row = self.machine.timings[deployment].target.plain(128) / 128 * deployment.placement.ranks
        self.spend(1.5 * self.machine.overheads.load + 3 * row * sum(map(len, [*prompts, *answers])))
        self.compared.append((prompts, answers))
        return Quality(Interval(0.05), Interval(0.9), 0.5, len(prompts), sum(map(len, answers)))

    def fit_together(self, deployments):
        used = Counter()
        for deployment in set(deployments):
            used.update(deployment.memory)
        return len(set(deployments)) < 2 or max(used.values(), default=0) <= 1

    def close(self):
        self.loaded.clear()

    def draft_in(self, deployment):
        draft = deployment.spec.draft
        return self.machine.draft or draft_of(
            bool(draft and draft.int8), bool(draft and draft.name == "poor")
        )
