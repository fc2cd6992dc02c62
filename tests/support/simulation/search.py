"""Runs the product's search on a simulated machine."""

from dataclasses import dataclass, fields, replace
from functools import cache
from tempfile import TemporaryDirectory

import optuna

from ssd_tune.cache import PassCache
from ssd_tune.measure.prompts import Prompts
from ssd_tune.search.budget import Budget
from ssd_tune.search.interrupts import Interrupts
from ssd_tune.search.objective import Objective
from ssd_tune.search.passes.plan import Problem
from ssd_tune.search.pipeline import measure
from ssd_tune.search.progress import Progress
from ssd_tune.search.resources import Resources
from ssd_tune.search.space import SearchSpace
from ssd_tune.search.study.studies import Studies
from ssd_tune.settings import load_group

from .machines import MACHINES
from .runner import SimulatedRunner
from .text import PER_KIND, sample_prompts
from .truth import Truth


@cache
def default_space():
    return load_group(SearchSpace, "space", "default")


def chain_space():
    """The default space's fixed chains."""
    return default_space().with_fixed_chains()


class RecordingProgress(Progress):
    """Keeps (seconds, candidate) each time that the search names its current pick."""

    def __init__(self, budget):
        super().__init__(budget)
        self.picks, self._elapsed = [], lambda: budget.elapsed

    def lead(self, candidate, speed):
        self.picks.append((self._elapsed(), candidate))


class _EmptyCache(PassCache):
    """Its folder goes when it does."""

    def __init__(self):
        self._temporary = TemporaryDirectory()
        super().__init__(self._temporary.name)


@dataclass(frozen=True)
class Simulation:
    measured: object
    """What `measure` returned."""
    runner: SimulatedRunner
    truth: Truth
    picks: list

    def true_speed(self, candidate):
        return self.truth.speed(candidate)


def make_search(
    runner,
    deployments=None,
    *,
    seconds=None,
    concurrency=(1,),
    prompts=168,
    max_tokens=128,
    temperature=0.0,
    space=None,
    storage=None,
    cache=None,
    study_key=None,
    hardware=None,
    shared=False,
    rates=(),
    **objective,
):
    """Returns the problem and the resources. A quarter of the prompts are held out."""
    deployments, ids = deployments or runner.machine.deployments, sample_prompts(prompts, runner.seed)
    held = max(1, round(prompts / 4))
    kinds = [each[0] // PER_KIND for each in (*ids[held:], *ids[:held])]
    workload = Prompts(ids[held:], ids[:held], max(ids, key=len), max_tokens, temperature, concurrency, kinds)
    # A prompt's first token names its text, so a lap's number must come after it.
    requests = [each._replace(common=1) for each in workload.traffic.requests]
    workload = replace(workload, sampled=replace(workload.traffic, requests=requests))
    space, key = (space or default_space()).for_workload(temperature), study_key or {}
    space = replace(
        space, prefill_chunk=tuple(each for each in space.prefill_chunk if each <= 128)
    )  # as loaded
    storage, names = storage or optuna.storages.InMemoryStorage(), [each.name for each in deployments]
    studies = Studies(storage, key, hardware or {"any": "simulated"}, space, names, concurrency, shared)
    text = [runner.seed, prompts, max_tokens, temperature]
    trace_keys = {each.draft: [each.draft, *text] for each in deployments if each.draft}
    problem = Problem(deployments, workload, space, Objective(**objective), key, trace_keys, rates=rates)
    budget = Budget(seconds or runner.machine.budget, runner.now)
    return problem, Resources(runner, studies, budget, RecordingProgress(budget), cache or _EmptyCache())


def truth_of(runner, problem):
    return Truth(runner, problem.space, problem.deployments, problem.prompts.max_tokens)


def simulate(machine, seed=0, **settings):
    """Runs a search up to its freeze pass.

    `machine` is a `Machine` or a name in MACHINES. `settings` are the runner's hooks and `make_search`'s.
    """
    hooks = {each.name: settings.pop(each.name) for each in fields(SimulatedRunner) if each.name in settings}
    runner = SimulatedRunner(MACHINES[machine](seed) if isinstance(machine, str) else machine, seed, **hooks)
    problem, resources = make_search(runner, **settings)
    measured = measure(problem, resources, Interrupts())
    return Simulation(measured, runner, truth_of(runner, problem), resources.progress.picks)
