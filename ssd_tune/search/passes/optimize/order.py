"""Chooses, from predictions, which deployments to search and in which order."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from operator import attrgetter

from ssd_runtime.policy import Mode
from ssd_tune.search.candidates import Deployment
from ssd_tune.search.objective import Score
from ssd_tune.search.passes.optimize.trials import Trials

_CLOSE, _FAR_BEHIND = 0.9, 0.75


def next_deployments(
    trials: Trials, searched: Sequence[Deployment], timed: Collection[Deployment]
) -> tuple[list[Deployment], list[Deployment]]:
    """Returns the deployments that a baseline still needs, and those that might hold a winner, best first.

    `timed` are those of the `searched` that gave results.
    """
    usable = [each for each in trials.problem.deployments if not trials.history.cannot_load(each)]
    scores = {each: _predicted_scores(trials, each) for each in usable}
    needed: list[Deployment] = []
    optional: dict[Deployment, float] = {}
    for mode in reversed(trials.problem.space.mode):
        able = {each: found[mode] for each, found in scores.items() if mode in found}
        if not able:
            continue
        # Predictions within 3% tie. Then one that is loaded anyway wins, and then one with more modes.
        bar = 0.97 * _best(able.values()).speed
        coarse = {each: (-round(score.excess, 1), score.speed >= bar) for each, score in able.items()}
        best = max(able, key=lambda each: (coarse[each], each in searched, each in needed, len(each.modes)))
        known = [each for each in able if each in timed]
        devices = attrgetter("ar_placement" if mode == "ar" else "placement")
        if best not in (*searched, *needed) and devices(best) not in map(devices, known):
            needed.append(best)
        overall = _best(score for found in scores.values() for score in found.values())
        for each, score in able.items():
            is_repeat = mode == "ar" and devices(each) in map(devices, (*known, *needed))
            is_close = score.excess <= overall.excess + 0.25 and score.speed >= _CLOSE * overall.speed
            if is_close and not is_repeat:
                optional[each] = max(optional.get(each, 0), score.speed)
    needed.sort(key=lambda each: trials.predictor.costs(each).target_pass(64))
    rest = [each for each in optional if each not in (*searched, *needed)]
    return needed, sorted(rest, key=lambda each: -optional[each])


def is_far_behind(trials: Trials, deployment: Deployment, searched: Sequence[Deployment]) -> bool:
    """Tells whether one of the `searched` is predicted so slow that it can only supply a baseline."""
    best = {each: _best(_predicted_scores(trials, each).values()) for each in searched}
    leader, own = _best(best.values()), best[deployment]
    return own.excess >= leader.excess and own.speed < _FAR_BEHIND * leader.speed


def _predicted_scores(trials: Trials, deployment: Deployment) -> dict[Mode, Score]:
    """Returns the best score that each mode is predicted to reach, over all concurrencies."""
    problem, predictor = trials.problem, trials.predictor
    space, scores = replace(problem.space, fan_out=problem.space.fan_out[:1]), defaultdict(list)
    for concurrency in problem.prompts.concurrency:
        speeds = predictor.predict(predictor.candidates(deployment, concurrency, space))
        fastest = {each.strategy.mode: each for each in sorted(speeds, key=speeds.__getitem__)}
        for mode, candidate in fastest.items():
            scores[mode].append(problem.objective.score(predictor.metrics(candidate, speeds[candidate])))
    return {mode: Score.over(each) for mode, each in scores.items()}


def _best(scores: Iterable[Score]) -> Score:
    return max(scores, key=lambda score: score.rank)
