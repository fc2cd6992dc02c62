"""A search's problem with its real runner, opened again for measuring."""

import shlex
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from benchmarks.tuner.yardstick import Yardstick
from ssd_runtime.frozen import read_frozen
from ssd_tune.cache import PassCache
from ssd_tune.results.evidence import Contender
from ssd_tune.results.search_record import SearchRecord
from ssd_tune.search.candidates import Deployment
from ssd_tune.search.passes.plan import Problem, plan
from ssd_tune.search.passes.predict import Predictor
from ssd_tune.search.passes.probe import probe
from ssd_tune.search.passes.trace import Tracer
from ssd_tune.search.settings import SearchSettings
from ssd_tune.search.worker.client import SubprocessRunner
from ssd_tune.settings import load_settings

_UNHURRIED = 3600.0


@dataclass(frozen=True)
class Lab:
    settings: SearchSettings
    problem: Problem
    runner: SubprocessRunner
    store: PassCache

    def yardstick(self, deployments: Sequence[Deployment]) -> Yardstick:
        """Traces these deployments' drafts on the held-out prompts, which no sampler sees."""
        prompts = self.problem.prompts
        keys = {draft: [key, "held out"] for draft, key in self.problem.trace_keys.items()}
        held_out = replace(self.problem, prompts=replace(prompts, search=prompts.held_out), trace_keys=keys)
        tracer, predictor = Tracer(held_out, _UNHURRIED, self.runner, self.store), Predictor(prompts)
        host = min(deployments, key=lambda each: each.target_cost.row_seconds)
        for each in deployments:
            if each.draft and each.draft not in predictor.traces:
                predictor = predictor.with_trace(each.draft, tracer.trace(each, host))
        return Yardstick(predictor, prompts, self.runner.run)

    def deployment_of(self, contender: Contender) -> Deployment:
        """Returns the contender's deployment; with no draft, one that gives the target the same devices."""
        return next(
            each
            for each in self.problem.deployments
            if contender.placement in (each.placement, each.ar_placement)
            and contender.draft in (None, each.draft)
        )


@contextmanager
def open_lab(words: Sequence[str], store: Path, tuned: Path | None = None) -> Iterator[Lab]:
    """Plans the search that `words` describe. The frozen file `tuned` gives tiles for its placements."""
    settings = load_settings(SearchSettings, [word for word in words if not word.startswith("json=")])
    problem = plan(probe(settings))
    if tuned:
        problem = replace(problem, earlier=read_frozen(tuned))
    with closing(SubprocessRunner(settings.trial_timeout, settings.cache_dir)) as runner:
        yield Lab(settings, problem, runner, PassCache(store))


def reopen_search(record: SearchRecord, folder: Path, store: Path) -> AbstractContextManager[Lab]:
    return open_lab(shlex.split(record.command)[2:], store, folder / "tuned.json")
