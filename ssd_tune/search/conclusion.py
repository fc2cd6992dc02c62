"""Turns what was measured into the frozen file, the record and the report."""

from dataclasses import dataclass, replace
from datetime import UTC, datetime

from ssd_runtime.errors import EngineError
from ssd_runtime.placement import Binding
from ssd_tune.results.evidence import ROLE_NAMES, Evidence, WorkloadSummary
from ssd_tune.results.search_record import SearchRecord, Timeline, write_record
from ssd_tune.search import findings
from ssd_tune.search.confirm import Ranking
from ssd_tune.search.freezing import config_of, destination, spec_of, write_config
from ssd_tune.search.problem import Problem
from ssd_tune.search.rig import TileFindings
from ssd_tune.search.tour import Tour
from ssd_tune.search.verdict import verdict, vllm_flags


@dataclass(frozen=True)
class Outcome:
    ranking: Ranking
    timeline: Timeline | None = None
    interrupted: bool = False
    failure: str | None = None


def conclude(problem: Problem, tour: Tour, outcome: Outcome, command: str) -> SearchRecord:
    """A search that failed still writes its report, and then raises EngineError."""
    from ssd_tune.report.search import write_report  # matplotlib is slow to import

    ranking, failure, folder = outcome.ranking, _failure(outcome, tour), problem.settings.out
    trials = findings.trial_records(tour)
    record = SearchRecord(
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        command=command,
        target=problem.model.target,
        drafts=problem.model.draft,
        random_weights=problem.model.weights == "random",
        machine=problem.machine,
        budget_seconds=problem.settings.budget,
        evidence=_evidence(problem, tour, outcome, failure),
        interrupted=outcome.interrupted,
        trials=trials,
        importances=tour.trials.studies.importances(),
        cost_model_error=findings.cost_model_error(trials),
        trace=findings.trace_summary(ranking, tour),
        surface=findings.surface(ranking, tour),
        timeline=outcome.timeline,
        pass_seconds={name: seconds for name, seconds in tour.budget.by_pass.items() if seconds},
    )
    if failure is None:
        record = _with_winner(record, problem, tour, ranking)
    write_record(record, folder)
    report = write_report(record, folder)
    if failure and not outcome.interrupted:
        raise EngineError(f"{failure} Nothing was frozen; {report} has the details.")
    return record


def _failure(outcome: Outcome, tour: Tour) -> str | None:
    if diverged := [
        ROLE_NAMES[role] for role, found in outcome.ranking.outputs.items() if found == "diverged"
    ]:
        return f"Outputs differ from AR's beyond a near-tie ({', '.join(diverged)}): a fault in ssd-tune."
    if outcome.failure or "winner" in outcome.ranking.roles:
        return outcome.failure
    if outcome.interrupted:
        return "The search was interrupted before any config had been timed at every concurrency."
    causes = [each.cause for each in tour.trials.observations if each.cause]
    last = f" The last cause: {causes[-1]}" if causes else ""
    return f"No trial succeeded.{last} A failed trial is not tried again: once that is fixed, use a new out=."


def _evidence(problem: Problem, tour: Tour, outcome: Outcome, failure: str | None) -> Evidence:
    ranking, workload = outcome.ranking, problem.workload
    warnings = [*tour.trials.rig.warnings, *ranking.warnings, *tour.warnings]
    if disturbed := tour.trials.disturbances:
        warnings.append(f"During {len(disturbed)} of the trials {disturbed[-1]}.")
    if failed := sum(each.failure is not None for each in tour.trials.observations):
        warnings.append(f"{failed} of the trials failed; the report gives their causes.")
    if "near_tie" in ranking.outputs.values():
        warnings.append("Some outputs differ from AR's at a near-tie, as kernels summed in another order.")
    return Evidence(
        verdict=failure or verdict(ranking, tour),
        objective=str(tour.objective),
        workload=WorkloadSummary(
            workload.name,
            workload.digest,
            workload.max_tokens,
            workload.temperature,
            workload.concurrency,
            ranking.measured_tokens,
        ),
        confirmed=ranking.confirmed and failure is None,
        contenders=findings.contenders(ranking, tour),
        trials=len(tour.trials.observations),
        seconds=tour.budget.elapsed,
        warnings=tuple(warnings),
    )


def _with_winner(record: SearchRecord, problem: Problem, tour: Tour, ranking: Ranking) -> SearchRecord:
    winner, evidence = ranking.roles["winner"], record.evidence
    limits_met = next(each.meets_limits for each in evidence.contenders if each.role == "winner")
    path = destination(problem.settings.out, evidence.confirmed, limits_met)
    write_config(config_of(ranking, tour, evidence, problem.model.name), path)
    tiles = tour.tiles.get(winner.site, TileFindings())
    return replace(
        record,
        config_path=str(path),
        binding=winner.site.binding if winner.draft else Binding(winner.site.binding.ranks),
        limits_met=limits_met,
        tile_gains=tuple(each for each in tiles.gains if winner.draft or each.model == "target"),
        nondeterministic_gain=tiles.nondeterministic_gain,
        vllm_flags=vllm_flags(spec_of(winner, tour)),
    )
