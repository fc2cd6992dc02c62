"""The freeze pass: writes the frozen file, the search's record and its report."""

from dataclasses import replace
from datetime import UTC, datetime
from statistics import median_low

from ssd_runtime.checkpoint.locate import read_config
from ssd_runtime.errors import EngineError
from ssd_runtime.frozen import FrozenConfig
from ssd_runtime.placement import Binding
from ssd_tune.plan.presets import suggested_draft
from ssd_tune.results.evidence import ROLE_NAMES, Evidence, WorkloadSummary
from ssd_tune.results.search_record import SearchRecord
from ssd_tune.results.weights import TargetWeights
from ssd_tune.search.passes.freeze import summary
from ssd_tune.search.passes.freeze.config import frozen_config
from ssd_tune.search.passes.freeze.files import config_path, write_results
from ssd_tune.search.passes.freeze.measurements import Measurements
from ssd_tune.search.passes.freeze.verdict import verdict
from ssd_tune.search.passes.freeze.vllm import nearest_in_vllm
from ssd_tune.search.passes.probe import Inputs
from ssd_tune.search.runner import TunedTiles

_OUTPUT_WARNINGS = {
    "near_tie": "Some outputs differ from AR's at a near-tie, as kernels summed in another order.",
    "beyond_near_tie": "Some outputs differ from AR's by more than a near-tie. Kernels summed in another "
    "order, which may explain it: run `ssd-tune verify` and `ssd-tune selftest` before you use this config.",
}


def freeze(inputs: Inputs, measured: Measurements, command: str) -> SearchRecord:
    """Writes the frozen file, record and report. A failed search writes the last two, then raises."""
    failure, trials = _failure(measured), summary.trial_records(measured)
    record = SearchRecord(
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        command=command,
        target=inputs.model.target,
        drafts=inputs.model.draft,
        random_weights=measured.problem.random_weights,
        acceptance=measured.problem.acceptance,
        machine=inputs.machine,
        budget_seconds=inputs.settings.budget,
        evidence=_evidence(inputs, measured, failure),
        interrupted=measured.findings.interrupted,
        trials=trials,
        importances=summary.importances(measured),
        cost_model_error=summary.cost_model_error(measured),
        trace=summary.trace_summary(measured),
        surface=summary.surface_points(measured),
        timeline=measured.ranking.timeline,
        pass_seconds={name: seconds for name, seconds in measured.pass_seconds.items() if seconds},
        suggested_draft=suggested_draft(inputs.model),
    )
    config, out = None, inputs.settings.out
    if failure is None:
        config = frozen_config(measured, record.evidence, inputs.model.name)
        record = _with_winner(record, measured, config)
        record = replace(record, config_path=str(config_path(out, record)))
    report = write_results(out, record, config)
    if failure and not measured.findings.interrupted:
        raise EngineError(f"{failure} Nothing was frozen; {report} has the details.")
    return record


def _failure(measured: Measurements) -> str | None:
    """Returns why nothing can be frozen, or None."""
    ranking, cause = measured.ranking, measured.history.last_cause
    if diverged := [ROLE_NAMES[role] for role, found in ranking.outputs.items() if found == "diverged"]:
        return (
            f"Outputs differ from AR's where they must be equal ({', '.join(diverged)}): a fault in ssd-tune."
        )
    if "winner" in ranking.roles:
        return None
    if measured.findings.interrupted:
        return "The search was interrupted before any config had been timed at every concurrency."
    last = f" The last cause: {cause}" if cause else ""
    return f"No trial succeeded.{last} A failed trial is not tried again: once that is fixed, use a new out=."


def _evidence(inputs: Inputs, measured: Measurements, failure: str | None) -> Evidence:
    ranking, workload, results = measured.ranking, inputs.workload, measured.history.results
    prompts, target = measured.problem.prompts, inputs.model.target_source
    loads = summary.under_loads(measured, ranking.roles["winner"]) if "winner" in ranking.roles else ()
    warnings = [*measured.runner_warnings, *measured.findings.warnings]
    if failed := sum(each.failure is not None for each in results):
        warnings.append(f"{failed} of the trials failed; the report gives their causes.")
    warnings += [text for found, text in _OUTPUT_WARNINGS.items() if found in ranking.outputs.values()]
    return Evidence(
        verdict=failure or verdict(measured),
        objective=str(measured.problem.objective),
        workload=WorkloadSummary(
            workload.name,
            workload.digest,
            prompts.max_tokens,
            prompts.temperature,
            workload.concurrency,
            measured.findings.trace.length or prompts.max_tokens,
            (median_low(map(len, prompts.numbered)), len(prompts.longest)),
            len(prompts.numbered),
            prompts.with_tools,
            prompts.with_grammar,
            workload.from_rows,
            workload.rows,
            prompts.traffic.shared,
            workload.is_trace,
            tuple(each.arrivals.rate or "trace" for each in loads if not each.arrivals.concurrency),
        ),
        confirmed=ranking.confirmed and failure is None,
        contenders=summary.contenders(measured),
        trials=len(results),
        seconds=measured.seconds,
        warnings=tuple(warnings),
        tile_gains=ranking.tile_gains,
        weights=TargetWeights.of(read_config(target).shapes(), target.quantize, measured.quality),
    )


def _with_winner(record: SearchRecord, measured: Measurements, config: FrozenConfig) -> SearchRecord:
    """Returns the record with the winner's details."""
    winner, evidence = measured.ranking.roles["winner"], record.evidence
    limits_met = next(each.meets_limits for each in evidence.contenders if each.role == "winner")
    tiles, binding = measured.findings.tiles.get(winner.deployment, TunedTiles()), winner.deployment.binding
    chain = config.baselines.get("chain")
    vllm = nearest_in_vllm(config.spec, chain.spec(config.spec.target) if chain else None)
    return replace(
        record,
        binding=binding if winner.draft else Binding(binding.ranks),
        limits_met=limits_met,
        tile_gains=tuple(each for each in tiles.gains if winner.draft or each.model == "target"),
        nondeterministic_gain=tiles.nondeterministic_gain,
        vllm_flags=vllm.flags,
        vllm_obstacle=vllm.obstacle,
        vllm_difference=vllm.difference,
    )
