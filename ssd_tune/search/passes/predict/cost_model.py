"""The seconds of a round: the roofline, times effects that are fitted to every trial on every deployment.

Each effect has a normal prior on its logarithm. Candidates share the effects of the parts that they have in
common, so a trial informs its neighbours and other deployments too, and the fit tells how well.
"""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property

import numpy as np

from ssd_tune.measure.clock import Array, Effects, Noise, Timing, fit_noise
from ssd_tune.measure.estimate import UNKNOWN
from ssd_tune.plan.rounds import GROWING_SECONDS, Figure, RoundModel, RoundShape, independent_rows
from ssd_tune.results.search_record import TileGain
from ssd_tune.search.candidates import Candidate, Deployment, ForwardCost
from ssd_tune.search.space import work_of

Prior = Mapping[Hashable, float]
"""Effects by name, each with its prior spread."""
Rounds = Sequence[tuple[Candidate, RoundShape]]
_NUDGE = 0.01  # for derivatives
_MOST_STEPS, _SETTLED = 6, 0.3  # of the fit, which is linear only near its result
_TILES_KEPT = {
    "tuned": 0.7,
    "runner_up": 0.4,
    "default": 0.0,
}  # of the kernels' own gain
_UNKNOWN_TILE_GAIN = 0.02


@dataclass(frozen=True)
class Costs(RoundModel):
    """A pass takes a soft maximum of `stream` and `rows * multiply`, plus `rows * extra`.

    With experts, `stream` is for one row, and grows with the others as `ForwardCost` describes.
    """

    target_stream: Figure
    target_multiply: Figure
    target_extra: Figure
    target_unread: Figure
    target_idle: Figure
    draft_stream: Figure
    draft_multiply: Figure
    draft_extra: Figure
    draft_unread: Figure
    draft_idle: Figure
    contention: Figure
    growing: Figure = GROWING_SECONDS

    @classmethod
    def roofline(cls, deployment: Deployment) -> "Costs":
        def terms(cost: ForwardCost) -> tuple[float, float, float, float, float]:
            return cost.stream_seconds, cost.row_seconds, cost.row_seconds / 5, cost.unread, cost.idle

        target = deployment.target_cost
        return cls(*terms(target), *terms(deployment.draft_cost or target), contention=0.05)

    def target_pass(self, rows: Figure) -> Figure:
        stream = self.target_stream * _growth(rows, self.target_unread, self.target_idle)
        return _soft_max(stream, rows * self.target_multiply) + rows * self.target_extra

    def draft_pass(self, rows: Figure) -> Figure:
        stream = self.draft_stream * _growth(rows, self.draft_unread, self.draft_idle)
        return _soft_max(stream, rows * self.draft_multiply) + rows * self.draft_extra


def _growth(rows: Figure, unread: Figure, idle: Figure) -> Figure:
    return 1 + unread * (1 - idle ** (independent_rows(rows) - 1))


def _soft_max(first: Figure, second: Figure) -> Figure:
    return np.sqrt(np.hypot(first**2, second**2))


def _term_priors(deployment: Deployment) -> list[Prior]:
    """Returns the effects on each field of `Costs`."""
    target, draft = deployment.ar_placement, (deployment.draft, deployment.placement)
    own: dict[str, Prior] = {"contention": {"contention": 1.0}, "growing": {"growing": 1.0}}
    for model, cost in (("target", deployment.target_cost), ("draft", deployment.draft_cost)):
        own |= {f"{model}_idle": {}, f"{model}_unread": {"unread": 0.2} if cost and cost.unread else {}}
    return [
        own[term]
        if term in own
        else {"machine": 0.6, term: 0.5, ("target", target): 0.15, (term, target): 0.2}
        if term.startswith("target")
        else {"machine": 0.6, term: 0.5, ("draft", draft): 0.3, (term, draft): 0.25}
        for term in (each.name for each in fields(Costs))
    ]


def _round_prior(candidate: Candidate, tile_gain: float) -> Prior:
    """Returns the effects on a round that no smooth curve has: kernels work on blocks of rows."""
    strategy, name, rows = candidate.strategy, candidate.deployment.name, candidate.rows
    has_steady_rows = not strategy.varies or (strategy.is_tree and not strategy.min_confidence)
    prior: dict[Hashable, float] = {}
    if has_steady_rows:
        prior["rows", candidate.deployment.ar_placement, rows] = 0.06
    work = "work", name, candidate.concurrency, strategy.branches, *work_of(strategy)
    prior[work] = 0.015 if has_steady_rows else 0.025
    if strategy.lookahead:
        prior["mode", name, strategy.mode, strategy.fallback, strategy.acceptance] = 0.02
    if strategy.varies:
        prior["proposals", strategy.mode, strategy.uses_draft, strategy.is_grown, strategy.is_tree] = 0.03
    if strategy.branches:
        prior["branches", name, candidate.concurrency * strategy.branch_rows] = 0.03
    if tile_gain:
        prior |= {("tiles", name): tile_gain / 2, ("tiles", name, candidate.tiles, rows): tile_gain / 2}
    return prior


def _tile_gain(candidate: Candidate, gains: Sequence[TileGain] | None) -> float:
    """Returns the share of a round that its tiles are expected to save: a part of what the kernels gained."""
    if candidate.tiles == "default" or not gains:
        return _TILES_KEPT[candidate.tiles] * _UNKNOWN_TILE_GAIN

    strategy = candidate.strategy

    def saved(model: str, rows: int) -> float:
        counts = range(1 if strategy.varies else rows, rows + 1)
        own = [each for each in gains if each.model == model and each.rows in counts]
        return 1 - sum(g.tuned_seconds for g in own) / sum(g.default_seconds for g in own) if own else 0.0

    drafting = saved("draft", candidate.rows // (strategy.most_drafted + 1)) / 4
    total = saved("target", candidate.rows) + (drafting if strategy.uses_draft else 0)
    return _TILES_KEPT[candidate.tiles] * max(total, _UNKNOWN_TILE_GAIN / 10)


@dataclass(frozen=True)
class Timed:
    """A trial, as the fit sees it."""

    candidate: Candidate
    shape: RoundShape
    log_seconds: float
    timing: Timing
    whole: bool


@dataclass(frozen=True)
class RoundSeconds:
    """The logarithms of some rounds' seconds."""

    logs: Array
    covariance: Array
    slopes: Array
    """Their derivatives by `RoundShape.ready`."""
    freedom: float


@dataclass(frozen=True)
class CostModel:
    trials: Sequence[Timed] = ()
    columns: Mapping[Hashable, int] = field(default_factory=dict)
    effects: Effects = field(default_factory=lambda: Effects(np.zeros(0), np.eye(0), 0.0, 0.0))
    noise: Noise | None = None
    tiles: Mapping[Deployment, Sequence[TileGain]] = field(default_factory=dict)

    def costs(self, deployment: Deployment) -> Costs:
        factors = np.exp([self._fitted(prior) for prior in _term_priors(deployment)])
        return Costs(*(factors * list(vars(Costs.roofline(deployment)).values())).tolist())

    def fitted_to(self, trials: Sequence[Timed]) -> "CostModel":
        """Returns the model for these trials, by Gauss-Newton steps from this one."""
        model, logs = self, np.array([each.log_seconds for each in trials])
        for step in range(_MOST_STEPS if trials else 0):
            predicted, _, design, columns = model._linearised([(t.candidate, t.shape) for t in trials])
            before = np.pad(model.effects.mean, (0, len(columns) - len(model.columns)))
            misfit = logs - predicted + design @ before
            noise = fit_noise([each.timing for each in trials], design, misfit, self.noise, steps=2)
            found = noise.effects(design, misfit)
            mean = found.mean if step == 0 else (before + 2 * found.mean) / 3  # full steps may swing for ever
            model = CostModel(trials, columns, replace(found, mean=mean), noise, self.tiles)
            if np.abs(mean - before).max() < _SETTLED:
                break
        return model

    def predicted(self, rounds: Rounds) -> RoundSeconds:
        """Returns the seconds of these candidates' rounds, each in its shape."""
        logs, slopes, design, _ = self._linearised(rounds)
        seen, unseen = design[:, : len(self.columns)], design[:, len(self.columns) :]
        covariance = seen @ self.effects.covariance @ seen.T + unseen @ unseen.T
        return RoundSeconds(logs + self.effects.level, covariance, slopes, max(1.0, self.effects.freedom))

    def measured(self, rounds: Rounds, whole: Sequence[bool]) -> RoundSeconds:
        """Returns the same from each candidate's own trials alone, the short ones or the `whole` ones."""
        logs, slopes, _, _ = self._linearised(rounds)
        columns, effects = self._own_effects
        own = [columns[candidate.work, each] for (candidate, _), each in zip(rounds, whole, strict=True)]
        covariance = UNKNOWN**2 * effects.covariance[np.ix_(own, own)]
        return RoundSeconds(
            logs + UNKNOWN * effects.mean[own] + effects.level, covariance, slopes, effects.freedom
        )

    @cached_property
    def _own_effects(self) -> tuple[Mapping[Hashable, int], Effects]:
        """Fits an effect for each kind of work. The model only accounts for each trial's luck."""
        keys = [(each.candidate.work, each.whole) for each in self.trials]
        columns: dict[Hashable, int] = {key: column for column, key in enumerate(dict.fromkeys(keys))}
        design = UNKNOWN * np.eye(len(columns))[[columns[key] for key in keys]]
        predicted = self._linearised([(each.candidate, each.shape) for each in self.trials])[0]
        misfit = np.array([each.log_seconds for each in self.trials]) - predicted
        noise = fit_noise([each.timing for each in self.trials], design, misfit, self.noise, steps=3)
        return columns, noise.effects(design, misfit)

    def _fitted(self, prior: Prior) -> float:
        mean, columns = self.effects.mean, self.columns
        return sum(spread * mean.item(columns[name]) for name, spread in prior.items() if name in columns)

    def _linearised(self, rounds: Rounds) -> tuple[Array, Array, Array, Mapping[Hashable, int]]:
        """Returns the rounds' log seconds, and their derivatives by `ready` and by each column's effect."""
        columns, by_deployment, by_candidate = dict(self.columns), defaultdict(list), defaultdict(list)
        for row, (candidate, _) in enumerate(rounds):
            by_deployment[candidate.deployment].append(row)
            by_candidate[candidate].append(row)
        shapes = np.array([shape for _, shape in rounds], float)
        logs, slopes, entries = np.zeros(len(rounds)), np.zeros(len(rounds)), []
        for deployment, rows in by_deployment.items():
            costs, shape = self.costs(deployment), RoundShape(*shapes[rows].T)
            terms = np.array(list(vars(costs).values()))
            nudged = Costs(*(terms[:, None] * np.exp(_NUDGE * np.eye(len(terms))))[:, :, None])
            logs[rows] = np.log(costs.parts(shape).seconds)
            less_ready = costs.parts(shape._replace(ready=shape.ready - _NUDGE)).seconds
            slopes[rows] = (logs[rows] - np.log(less_ready)) / _NUDGE
            shares = (np.log(nudged.parts(shape).seconds) - logs[rows]) / _NUDGE
            entries += [
                (rows, prior, share) for prior, share in zip(_term_priors(deployment), shares, strict=True)
            ]
        for candidate, rows in by_candidate.items():
            tile_gain = _tile_gain(candidate, self.tiles.get(candidate.deployment))
            prior = _round_prior(candidate, tile_gain)
            logs[rows] += self._fitted(prior) - tile_gain
            entries.append((rows, prior, 1.0))
        placed = [
            (rows, columns.setdefault(name, len(columns)), spread * share)
            for rows, prior, share in entries
            for name, spread in prior.items()
        ]
        design = np.zeros((len(rounds), len(columns)))
        for rows, column, values in placed:
            design[rows, column] += values
        return logs, slopes, design, columns
