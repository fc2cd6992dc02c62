"""Records a few rounds for the report's picture."""

from contextlib import suppress
from dataclasses import replace

from ssd_runtime.timeline import Span
from ssd_tune.results.search_record import Timeline, TimelineSpan
from ssd_tune.search.passes.confirm.ranking import Ranking
from ssd_tune.search.passes.predict import Predictor
from ssd_tune.search.resources import Resources
from ssd_tune.search.runner import RunFailed

_ROUNDS = 6


def record_timeline(ranking: Ranking, predictor: Predictor, resources: Resources) -> Timeline | None:
    """Records the winner, or the best SSD where AR wins, if it is loaded and the budget has room."""
    winner, problem, runner = ranking.roles["winner"], predictor.problem, resources.runner
    for config in filter(None, (ranking.roles.get("ssd") if winner.mode == "ar" else None, winner)):
        candidate = config.candidates[0]
        seconds = predictor.prefill_seconds(candidate.deployment, candidate.concurrency)
        seconds += _ROUNDS * predictor.round_seconds(candidate, 0.0)
        if not runner.is_loaded(candidate.deployment) or seconds > resources.budget.left_with_overrun:
            continue
        each_round = 1 if problem.assumes_acceptance else predictor.replay(candidate).tokens_per_round
        tokens = min(problem.prompts.max_tokens, 1 + round(_ROUNDS * each_round))
        numbered = problem.prompts.numbered
        shortest = min(range(len(numbered)), key=lambda each: len(numbered[each]))
        load = problem.prompts.load([shortest] * candidate.concurrency, tokens)
        load = replace(
            load, temperature=0.0, sampling=(), ignore_eos=True, seconds=resources.budget.left_with_overrun
        )
        with suppress(RunFailed):
            spans = runner.timeline(candidate, load)
            spans = sorted((span for span in spans if span.name != "prefill"), key=lambda span: span.start)
            label = f"{candidate.strategy.label} on {candidate.placement}"
            return Timeline(label, tuple(_since(spans[0].start, span) for span in spans))
    return None


def _since(zero: float, span: Span) -> TimelineSpan:
    return TimelineSpan(span.track, span.name, span.start - zero, span.end - zero, span.name == "miss")
