"""A search's problem with its real rig, opened again for measuring."""

import shlex
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from benchmarks.tuner.yardstick import Yardstick
from ssd_runtime.frozen import read_frozen
from ssd_runtime.spec import Options
from ssd_tune.cache import PassCache
from ssd_tune.results.evidence import Contender
from ssd_tune.results.search_record import SearchRecord
from ssd_tune.search.pipeline import tile_job
from ssd_tune.search.predictor import Predictor
from ssd_tune.search.problem import Problem, pose
from ssd_tune.search.replay import Replayer
from ssd_tune.search.settings import SearchSettings
from ssd_tune.search.site import Site
from ssd_tune.search.trace_pass import TracePass
from ssd_tune.search.worker_rig import WorkerRig
from ssd_tune.settings import load_settings

_UNHURRIED = 3600.0


@dataclass(frozen=True)
class Lab:
    problem: Problem
    rig: WorkerRig
    store: PassCache

    def yardstick(self, sites: Sequence[Site]) -> Yardstick:
        """For the drafts of these sites. Its trace is of the held-out prompts, which no sampler sees."""
        problem, prompts = self.problem, self.problem.prompts
        keys = {draft: [key, "held out"] for draft, key in problem.trace_keys.items()}
        tracing = TracePass(self.rig, replace(prompts, search=prompts.held_out), self.store, keys, _UNHURRIED)
        host, predictor = min(sites, key=lambda s: s.target_cost.row_seconds), Predictor(prompts.temperature)
        for site in sites:
            if site.draft and site.draft not in predictor.traces:
                predictor.traces[site.draft] = Replayer(tracing.trace(site, host))
        return Yardstick(predictor, prompts, self.rig.run)

    def site_of(self, contender: Contender) -> Site:
        """For a config with no draft, a site that gives the target the same devices."""
        return next(
            site
            for site in self.problem.sites
            if site.placement_for(contender.policy.modes) == contender.placement
            and contender.draft in (None, site.draft)
        )


@contextmanager
def open_lab(problem: Problem, store: Path) -> Iterator[Lab]:
    folder = problem.settings.cache_dir
    options = Options(cache_dir=str(folder) if folder else None)
    job = partial(tile_job, problem, options, PassCache.in_cache_dir(folder), None)
    with closing(WorkerRig(options, problem.settings.trial_timeout, job)) as rig:
        yield Lab(problem, rig, PassCache.in_cache_dir(store))


def problem_of_words(words: Sequence[str]) -> Problem:
    return pose(load_settings(SearchSettings, [word for word in words if not word.startswith("json=")]))


def problem_of_search(record: SearchRecord, folder: Path) -> Problem:
    """With the frozen file's tiles for the placements that it names."""
    return replace(
        problem_of_words(shlex.split(record.command)[2:]), earlier=read_frozen(folder / "tuned.json")
    )
