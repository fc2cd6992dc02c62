"""Times one setup on the real runtime, and records it in the study whatever becomes of it."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from statistics import fmean

from ssd_tune.measure import Sample
from ssd_tune.measure.prompts import Prompts
from ssd_tune.search.budget import Budget
from ssd_tune.search.observation import Observation
from ssd_tune.search.predictor import Predictor
from ssd_tune.search.rig import Rig, RunFailed
from ssd_tune.search.site import Setup, Site
from ssd_tune.search.study import Studies

_FEWEST_ROUNDS, _MOST_ROUNDS = 6, 48


class Trials:
    def __init__(
        self,
        rig: Rig,
        studies: Studies,
        predictor: Predictor,
        prompts: Prompts,
        budget: Budget,
        on_trial: Callable[[Setup, float], None] = lambda setup, speed: None,
    ) -> None:
        self.rig, self.studies, self.predictor, self.prompts = rig, studies, predictor, prompts
        self.observations = studies.observations()
        self._prefill: dict[tuple[Site, int], float] = {}
        self.disturbances: list[str] = []
        self._budget, self._on_trial = budget, on_trial
        self._warm: tuple[Site, int] | None = None
        self._was_disturbed = False

    def on(self, site: Site, concurrency: int) -> list[Observation]:
        return [
            each for each in self.observations if (each.site, each.concurrency) == (site.name, concurrency)
        ]

    def speeds(self, site: Site, concurrency: int) -> dict[Setup, float]:
        """The mean tokens per second of each setup that has been timed and has never failed."""
        found: dict[Setup, list[float]] = {}
        for each in self.on(site, concurrency):
            found.setdefault(each.setup(site), []).append(self.speed(site, each))
        return {setup: fmean(speeds) for setup, speeds in found.items() if all(speeds)}

    def speed(self, site: Site, observation: Observation) -> float:
        return 0.0 if observation.failure else self.predictor.measured(site, observation)

    def has_failed(self, setup: Setup) -> bool:
        earlier = self.on(setup.site, setup.concurrency)
        return any(each.failure and each.setup(setup.site) == setup for each in earlier)

    def cannot_load(self, site: Site) -> bool:
        return any(each.while_loading and each.site == site.name for each in self.observations)

    def prefill_seconds(self, site: Site, concurrency: int) -> float:
        """For this many typical prompts that arrive together. Predicted, until the site has been visited."""
        if (site, concurrency) in self._prefill:
            return self._prefill[site, concurrency]
        tokens = sum(map(len, self.prompts.for_trial(concurrency, 1).prompts))
        return self.predictor.costs(site).target_pass(tokens)

    def warm_up(self, setup: Setup) -> None:
        """Fill the prefix caches, so that trials spend their time decoding. It also times a cold start."""
        place = (setup.site, setup.concurrency)
        if self._warm != place:
            load = self.prompts.for_trial(setup.concurrency, 2, cold=True)
            self._prefill[place] = max(
                each.first_token_seconds for each in self.rig.run(setup, load).requests
            )
            self._warm = place if setup.strategy.lookahead or not setup.site.draft else None

    def run(self, setup: Setup, seconds: float) -> float:
        """Tokens per second from about `seconds` of decoding; 0 if the trial failed."""
        observation = self._record(setup, partial(self._sample, setup, seconds))
        return self.speed(setup.site, observation)

    def record_failure(self, setup: Setup, failure: RunFailed) -> None:
        """For a failure outside a trial, so that this setup is not tried again either."""

        def fail() -> Sample:
            raise failure

        self._record(setup, fail)

    def _record(self, setup: Setup, run: Callable[[], Sample]) -> Observation:
        (predicted,) = self.predictor.predict([setup])

        def measure() -> tuple[Observation, float]:
            found = Observation.of(setup, predicted)
            try:
                found = found.timed(run())
            except RunFailed as error:
                self._warm = None
                found = replace(
                    found, failure=error.kind, cause=str(error), while_loading=error.while_loading
                )
            return replace(found, seconds=self._budget.elapsed), self.speed(setup.site, found)

        observation = self.studies.run(setup, measure)
        self.observations = self.studies.observations()
        self.predictor.learn(setup.site, self.observations)
        self._on_trial(setup, self.speed(setup.site, observation))
        return observation

    def _sample(self, setup: Setup, seconds: float) -> Sample:
        self.warm_up(setup)
        per_round = self.predictor.replay(setup.site, setup.strategy).tokens_per_round
        rounds = seconds * self.predictor.predict([setup])[0] / (setup.concurrency * per_round)
        # Requests join the batch over several steps, and only the time when all have joined counts.
        rounds = min(max(rounds, _FEWEST_ROUNDS), _MOST_ROUNDS) + setup.concurrency // 8
        load = self.prompts.for_trial(setup.concurrency, 1 + math.ceil(rounds * self.predictor.pace(setup)))
        room = setup.site.spec.capacity.max_context - max(map(len, load.prompts))
        load = replace(load, max_tokens=min(load.max_tokens, room))
        sample = self.rig.run(setup, load)
        if sample.disturbance and not self._was_disturbed:  # it may be over already
            sample = self.rig.run(setup, load)
        self._was_disturbed = sample.disturbance is not None
        if sample.disturbance:
            self.disturbances.append(sample.disturbance)
        return sample
