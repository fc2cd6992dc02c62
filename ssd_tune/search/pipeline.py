"""Runs the passes in order: probe, plan, optimize (with tiles, trace and predict), confirm and freeze."""

import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path

from ssd_runtime.files.atomic import write_errors
from ssd_tune.cache import PassCache
from ssd_tune.results.search_record import SearchRecord
from ssd_tune.search.budget import Budget
from ssd_tune.search.command_line import without_password
from ssd_tune.search.interrupts import Interrupts
from ssd_tune.search.passes.confirm import confirm
from ssd_tune.search.passes.confirm.ranking import rank_by_trials
from ssd_tune.search.passes.freeze import freeze
from ssd_tune.search.passes.freeze.measurements import Measurements
from ssd_tune.search.passes.optimize import optimize
from ssd_tune.search.passes.plan import Problem, plan
from ssd_tune.search.passes.probe import probe
from ssd_tune.search.progress import Progress, Update
from ssd_tune.search.resources import Resources
from ssd_tune.search.settings import SearchSettings
from ssd_tune.search.study.journal import damage_errors
from ssd_tune.search.study.storage import JOURNAL, open_storage
from ssd_tune.search.study.studies import Studies, quiet_optuna
from ssd_tune.search.worker.client import SubprocessRunner


def run_search(
    settings: SearchSettings,
    command: str,
    update: Update | None = None,
    config_dir: Path | None = None,
    started: float | None = None,
) -> SearchRecord:
    """Runs a whole search. `started` is when its budget began, by `time.monotonic`."""
    started, interrupts = started or time.monotonic(), Interrupts()
    with interrupts.installed(), quiet_optuna():
        inputs = probe(settings)
        problem = plan(inputs)
        spent = time.monotonic() - started - problem.download_seconds
        with open_resources(settings, problem, spent, update, config_dir) as resources:
            measured = measure(problem, resources, interrupts)
            resources.progress.say("Writing the results")
            return freeze(inputs, measured, without_password(command))


def measure(problem: Problem, resources: Resources, interrupts: Interrupts) -> Measurements:
    """Runs the passes that use the machine. After an interrupt, the trials so far give the ranking."""
    searched, ranking = optimize(problem, resources), None
    if not searched.interrupted:
        with suppress(KeyboardInterrupt):
            ranking = confirm(problem, searched, resources)
            interrupts.disarm()
    resources.runner.close()
    history = resources.studies.history
    loadable = {key: speeds for key, speeds in searched.speeds.items() if not history.cannot_load(key[0])}
    return Measurements(
        problem,
        searched,
        ranking or rank_by_trials(problem, replace(searched, speeds=loadable)),
        history,
        resources.studies.importances(),
        resources.budget.elapsed,
        dict(resources.budget.by_pass),
        tuple(resources.runner.warnings),
        interrupted=ranking is None,
    )


@contextmanager
def open_resources(
    settings: SearchSettings, problem: Problem, spent: float, update: Update | None, config_dir: Path | None
) -> Iterator[Resources]:
    with write_errors(settings.out):
        settings.out.mkdir(parents=True, exist_ok=True)
    runner = SubprocessRunner(settings.trial_timeout, settings.cache_dir, config_dir)
    budget, cache = Budget(settings.budget, runner.now, spent), PassCache(settings.cache_dir)
    hardware = {str(each.placement): str(each.hardware) for each in problem.deployments}
    names, shared = [each.name for each in problem.deployments], settings.storage is not None
    with open_storage(settings.storage, settings.out) as storage, closing(runner):
        key, concurrencies = problem.study_key, problem.prompts.concurrency
        with nullcontext() if shared else damage_errors(settings.out / JOURNAL):
            studies = Studies(storage, key, hardware, problem.space, names, concurrencies, shared)
        yield Resources(runner, studies, budget, Progress(budget, update), cache)
