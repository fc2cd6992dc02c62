"""What the measuring passes act on. Each part owns its state: a pass calls it, and assigns nothing in it."""

from dataclasses import dataclass

from ssd_tune.cache import PassCache
from ssd_tune.search.budget import Budget
from ssd_tune.search.candidates import Candidate
from ssd_tune.search.progress import Progress
from ssd_tune.search.runner import RunFailed, TrialRunner
from ssd_tune.search.study.history import TrialResult
from ssd_tune.search.study.studies import ScoredTrial, Studies


@dataclass(frozen=True)
class Resources:
    runner: TrialRunner
    studies: Studies
    budget: Budget
    progress: Progress
    cache: PassCache

    def record_failure(self, candidate: Candidate, error: RunFailed) -> None:
        """Stores a failure outside a trial as a failed trial, so that the candidate is not tried again."""
        self.studies.add(
            candidate, ScoredTrial(TrialResult.of(candidate, 0.0, self.budget.elapsed).failed(error))
        )
