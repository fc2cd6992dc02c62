"""Records a few rounds for the report's picture."""

from contextlib import suppress

from ssd_runtime.timeline import Span
from ssd_tune.results.search_record import Timeline, TimelineSpan
from ssd_tune.search.passes.confirm.ranking import Ranking
from ssd_tune.search.passes.predict import Predictor
from ssd_tune.search.runner import RunFailed, TrialRunner

_ROUNDS = 6


def record_timeline(ranking: Ranking, predictor: Predictor, runner: TrialRunner) -> Timeline | None:
    """Records the best SSD, or else the winner, if it is still loaded: a picture is not worth a load."""
    for config in filter(None, (ranking.roles.get("ssd"), ranking.roles["winner"])):
        candidate, prompts = config.candidates[0], predictor.prompts
        if not runner.is_loaded(candidate.deployment):
            continue
        tokens = min(prompts.max_tokens, 1 + round(_ROUNDS * predictor.tokens_per_round(candidate)))
        with suppress(RunFailed):
            spans = runner.timeline(candidate, prompts.for_trial(candidate.concurrency, tokens))
            spans = sorted((span for span in spans if span.name != "prefill"), key=lambda span: span.start)
            label = f"{config.label} on {config.placement}"
            return Timeline(label, tuple(_since(spans[0].start, span) for span in spans))
    return None


def _since(zero: float, span: Span) -> TimelineSpan:
    return TimelineSpan(span.track, span.name, span.start - zero, span.end - zero, span.name == "miss")
