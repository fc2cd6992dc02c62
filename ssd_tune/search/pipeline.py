"""The passes in order: probe and plan; tiles, trace, predict and search on each site; confirm; freeze."""

import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path

from ssd_runtime.errors import EngineError, InputError
from ssd_runtime.spec import Options, Tiles
from ssd_tune.cache import PassCache
from ssd_tune.results.search_record import SearchRecord, Timeline
from ssd_tune.search import budget as shares
from ssd_tune.search.budget import Budget
from ssd_tune.search.command_line import without_password
from ssd_tune.search.conclusion import Outcome, conclude
from ssd_tune.search.confirm import Confirmation, Ranking, unconfirmed
from ssd_tune.search.finalists import Finalists
from ssd_tune.search.interrupts import Interrupts
from ssd_tune.search.predictor import Predictor
from ssd_tune.search.problem import Problem, pose
from ssd_tune.search.progress import Progress
from ssd_tune.search.rig import Rig, RunFailed, TileJob
from ssd_tune.search.settings import SearchSettings
from ssd_tune.search.site import Site
from ssd_tune.search.storage import open_storage
from ssd_tune.search.study import Studies, quiet_optuna
from ssd_tune.search.tour import Tour
from ssd_tune.search.trace_pass import TracePass
from ssd_tune.search.trials import Trials
from ssd_tune.search.worker_rig import WorkerRig

Update = Callable[[str, float | None], None]
_TIMELINE_ROUNDS = 6


def run_search(
    settings: SearchSettings,
    command: str,
    update: Update | None = None,
    config_dir: Path | None = None,
    started: float | None = None,
) -> SearchRecord:
    """`started` is when the budget began, by `time.monotonic`."""
    started, interrupts = started or time.monotonic(), Interrupts()
    with interrupts.installed(), quiet_optuna():
        problem = pose(settings)
        spent = time.monotonic() - started - problem.download_seconds
        with open_tour(problem, spent, update, config_dir) as tour:
            try:
                outcome = measure(tour)
                interrupts.armed = False
            except KeyboardInterrupt:
                tour.trials.observations = tour.trials.studies.observations()
                outcome = Outcome(_from_trials(tour), interrupted=True)
            tour.trials.rig.close()
            tour.say("Writing the results")
            return conclude(problem, tour, outcome, without_password(command))


def measure(tour: Tour) -> Outcome:
    tour.run()
    ranking = _from_trials(tour)
    if "winner" not in ranking.roles:
        return Outcome(ranking)
    timeline = _timeline(ranking, tour)
    if any(site.spec.target.weights == "random" for site in tour.sites):
        return Outcome(ranking, timeline)  # they accept nothing, so the wall clock would mislead
    finalists = Finalists.of(tour.so_far(), tour.space, tour.merit)
    with tour.budget.spending("confirm"):
        confirmation = Confirmation(tour.trials, tour.objective, tour.budget, tour.say)
        try:
            return Outcome(confirmation.run(finalists, lambda each: tour.tiles_of(each) != Tiles()), timeline)
        except EngineError as error:
            return Outcome(ranking, timeline, failure=str(error))


@contextmanager
def open_tour(
    problem: Problem, spent: float = 0.0, update: Update | None = None, config_dir: Path | None = None
) -> Iterator[Tour]:
    """The storage, the workers and the passes, ready to run."""
    settings, prompts, sites = problem.settings, problem.prompts, problem.sites
    try:
        settings.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"Cannot make the folder {settings.out}: {error.strerror}. Choose another out=."
        ) from None
    cache = PassCache.in_cache_dir(settings.cache_dir)
    options = Options(cache_dir=str(settings.cache_dir) if settings.cache_dir else None)
    job = partial(tile_job, problem, options, cache, config_dir)
    rig: Rig = WorkerRig(options, settings.trial_timeout, job)
    budget, real = Budget(settings.budget, rig.now, spent), problem.model.weights == "checkpoint"
    hardware = {str(site.placement): str(site.hardware) for site in sites}
    with open_storage(settings.storage, settings.out) as storage, closing(rig):
        names, shared = [site.name for site in sites], settings.storage is not None
        studies = Studies(
            storage, problem.question, hardware, problem.space, names, prompts.concurrency, shared
        )
        progress = Progress(budget, update)
        trials = Trials(rig, studies, Predictor(prompts.temperature, real), prompts, budget, progress.saw)
        trace_pass = TracePass(rig, prompts, cache, problem.trace_keys, shares.TRACE * settings.budget)
        yield Tour(
            trials,
            sites,
            problem.space,
            settings.objective,
            budget,
            trace_pass if real else None,
            settings.seed,
            problem.hints,
            progress.say,
        )


def _from_trials(tour: Tour) -> Ranking:
    return unconfirmed(Finalists.of(tour.so_far(), tour.space, tour.merit), tour.trials)


def _timeline(ranking: Ranking, tour: Tour) -> Timeline | None:
    """Only on a site that is still loaded: a picture is not worth a load."""
    trials = tour.trials
    lineups = [ranking.roles[role] for role in ("ssd", "winner") if role in ranking.roles]
    for lineup in lineups:
        setup = lineup.setups[0]
        if trials.rig.holds(setup.site):
            tokens = min(
                trials.prompts.max_tokens, 1 + round(_TIMELINE_ROUNDS * trials.predictor.pace(setup))
            )
            with suppress(RunFailed):
                spans = trials.rig.timeline(setup, trials.prompts.for_trial(setup.concurrency, tokens))
                return Timeline(f"{lineup.label} on {lineup.placement}", tuple(spans))
    return None


def tile_job(
    problem: Problem, options: Options, cache: PassCache, config_dir: Path | None, site: Site, seconds: float
) -> TileJob:
    """Tiles are tuned for the row counts of a plain pass, a verify and a fan-out, and for prefill."""
    levels, key = problem.prompts.concurrency, site.hardware
    chunk = site.spec.capacity.prefill_chunk
    rows = {1, 4, 8, chunk} | {min(chunk, level * width) for level in levels for width in (1, 4)}
    fan_out = {min(chunk, level * 12) for level in levels} if site.placement.draft_is_worker else set()
    target = key and f"{key.target} / {site.placement.ranks}"
    return TileJob(
        spec=site.spec,
        binding=site.binding,
        options=options,
        seconds=seconds,
        target_rows=sorted(rows),
        draft_rows=sorted({1, chunk, *levels} | fan_out | ({4} if fan_out else set())),
        devices={"target": str(target), "draft": str(key.draft if key and key.draft else target)},
        passes_dir=str(cache.folder),
        config_dir=str(config_dir) if config_dir else None,
        inherited=problem.inherited_tiles(site),
    )
