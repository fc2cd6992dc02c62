"""Checks a frozen config on this machine: its hardware, its tokens, its speed and its limits."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Any, Literal

from ssd_runtime.errors import EngineError, InputError
from ssd_runtime.frozen import Opened, open_config, waivers
from ssd_runtime.hardware.probe import probe_machine
from ssd_runtime.policy import Policy
from ssd_runtime.spec import ModelSource, Options
from ssd_runtime.speculation.imposed import imposed_rates
from ssd_tune.compare.claims import (
    Answer,
    VerifyStatus,
    judge_limit,
    judge_speed,
    recorded_limits,
    worst_status,
)
from ssd_tune.compare.rounds import PromptBatches, as_tuned
from ssd_tune.compare.runner import BenchRunner, disturbances, place, sized_for
from ssd_tune.compare.traffic import ServedTraffic
from ssd_tune.measure import Load, Sample
from ssd_tune.measure.equality import Agreement, Difference, compare_outputs, score_gap, worst
from ssd_tune.measure.traffic import Arrivals
from ssd_tune.results.evidence import Evidence, Latency, Result
from ssd_tune.workloads import Workload

_TOKEN_ROUNDS, _TOKEN_LIMIT = 3, 64
_MOST_RUNS = 256  # the estimator's cost grows with their cube
_ADVICE: dict[VerifyStatus, str] = {
    "fail": "Stop other work on the devices, or retune with `ssd-tune search from=FILE`.",
    "cannot tell": "The runs vary too much to judge. Stop other work on the devices, or raise budget=.",
}


@dataclass(frozen=True)
class VerifyCheck:
    name: Literal["machine", "tokens", "speed", "limits"]
    status: VerifyStatus
    detail: str


@dataclass(frozen=True)
class Effort:
    runs: int
    """At each concurrency, before the first judgement."""
    seconds: float
    """For further runs, where those cannot tell."""


@dataclass(frozen=True)
class _Claim:
    """What the file records at one concurrency, and the loads that test it."""

    result: Result
    loads: Sequence[Load]
    varies: bool


def check_machine(path: Any, **selection: Any) -> tuple[VerifyCheck, Opened | None]:
    """Checks that the file loads here. Returns the config too, with every check waived if it must be."""
    try:
        opened = open_config(path, **selection)
    except (InputError, EngineError) as error:
        failed = VerifyCheck("machine", "fail", str(error))
    else:
        waived = [name for name in selection["allow"] if name != "random_weights"]
        detail = f"The file loads here. It was tuned on {opened.config.hardware}."
        if waived:
            detail += f" Waived: {', '.join(waived)}."
        return VerifyCheck("machine", "pass", detail), opened
    selection["allow"] = waivers.WAIVERS
    waivers.logger.disabled = True  # these waivers are not the user's, so no warning may say that they are
    try:
        return failed, open_config(path, **selection)
    except (InputError, EngineError):
        return failed, None
    finally:
        waivers.logger.disabled = False


def check_running(
    opened: Opened,
    workload: Workload,
    effort: Effort,
    tolerance: float,
    options: Options,
    note: Callable[[str], None],
    *,
    chosen: bool,
) -> list[VerifyCheck]:
    """Checks the tokens, the speed, and any limits. `chosen` says that the user gave the workload."""
    spec, evidence = opened.spec, Evidence.from_json(opened.config.evidence)
    same_prompts = evidence is not None and evidence.workload.digest == workload.digest
    winner = evidence.contender("winner") if evidence else None
    results = [each for each in winner.results if each.speed.tokens_per_second.value] if winner else []
    limits, tuned = recorded_limits(evidence), evidence.workload if evidence else None
    workload = as_tuned(workload, tuned) if tuned else workload
    # A latency depends on the prompts' lengths, and on when they arrive.
    limits_apply = (same_prompts or chosen) and bool(workload.rate or not (tuned and tuned.rate))
    batches = PromptBatches(workload, spec.target, tuned.measured_tokens if tuned else 0)
    traffic = ServedTraffic(batches.prompts, workload.loads if limits and limits_apply else ())
    claims = [
        _Claim(
            each,
            [batch.load for batch in batches.take(each.speed.concurrency, max(effort.runs, _MOST_RUNS))],
            spec.policy.at(each.speed.concurrency).varies,
        )
        for each in results
    ]
    compared = _token_loads(batches, spec.policy, spec.capacity.max_batch)
    spec = sized_for(spec, [*compared, *(load for claim in claims for load in claim.loads)], traffic.longest)
    assignment = place(spec, probe_machine(), opened.config.hardware)
    placed = {"tuned": (spec, assignment), "ar": (spec.without_draft(), assignment)}
    same_text = same_prompts and (spec.target.weights != "random" or spec.target.acceptance is not None)
    with closing(BenchRunner(placed, options)) as runner:
        note("Comparing tokens with AR's")
        try:
            tokens = _compare_tokens(runner, compared, spec.target)
        except EngineError as error:
            tokens = "fail", f"The engine failed: {error}"
            runner.close()  # the timing starts afresh
        try:
            speed = _check_claims(runner, claims, effort, tolerance, same_text, note)
            serve = partial(runner.serve, "tuned", capacity=opened.spec.capacity)
            latency = _check_limits(serve, traffic, limits, effort, note)
        except EngineError as error:
            speed = latency = "fail", f"The engine failed: {error}"
    if not limits_apply:
        latency = "skipped", "The limits are for the requests that were tuned on. Add workload.path=FILE."
    checks = [VerifyCheck("tokens", *tokens), VerifyCheck("speed", *speed), VerifyCheck("limits", *latency)]
    return checks if limits else checks[:2]


def _check_claims(
    runner: BenchRunner,
    claims: Sequence[_Claim],
    effort: Effort,
    tolerance: float,
    same_text: bool,
    note: Callable[[str], None],
) -> Answer:
    """Returns the answer on speed. It doubles the runs wherever it cannot tell yet."""
    samples: list[list[Sample]] = [[] for _ in claims]
    answers: dict[int, Answer] = {}
    undecided, wanted, deadline = list(range(len(claims))), effort.runs, math.inf
    while undecided and time.monotonic() < deadline:
        for number, index in product(range(len(samples[undecided[0]]), wanted), undecided):
            if time.monotonic() < deadline:
                note(f"Timing run {number + 1} at concurrency {claims[index].result.speed.concurrency}")
                samples[index].append(runner.run("tuned", claims[index].loads[number]))
        for index in undecided:
            claim, runs = claims[index], samples[index]
            answers[index] = judge_speed(runs, claim.result.speed, tolerance, same_text, claim.varies)
        undecided = [at for at in undecided if answers[at][0] == "cannot tell"]
        if wanted >= _MOST_RUNS:
            break
        wanted, deadline = min(2 * wanted, _MOST_RUNS), min(deadline, time.monotonic() + effort.seconds)
    speeds = [(Arrivals(claims[at].result.speed.concurrency), found) for at, found in answers.items()]
    disturbed = disturbances([each for runs in samples for each in runs])
    return _joined(speeds, [f"The tolerance is {tolerance:.0%}.", *disturbed])


def _check_limits(
    serve: Callable[[Load], Sample],
    traffic: ServedTraffic,
    limits: Sequence[Latency],
    effort: Effort,
    note: Callable[[str], None],
) -> Answer:
    """Serves the traffic at each load, and more of it wherever that cannot tell yet."""
    samples: dict[Arrivals, list[Sample]] = {each: [] for each in traffic.loads}
    answers: dict[Arrivals, list[Answer]] = {}
    undecided, deadline = list(samples), math.inf
    while undecided and time.monotonic() < deadline:
        for arrivals in undecided:
            note(f"Serving the traffic at {arrivals}")
            sent = sum(len(each.requests) for each in samples[arrivals])
            load = traffic.load(arrivals, max(sent, traffic.count(arrivals, effort.runs)), sent)
            left = None if math.isinf(deadline) else deadline - time.monotonic()
            samples[arrivals].append(serve(replace(load, seconds=left)))
            answers[arrivals] = [judge_limit(samples[arrivals], limit) for limit in limits]
        undecided = [at for at in undecided if worst_status(each for each, _ in answers[at]) == "cannot tell"]
        deadline = min(deadline, time.monotonic() + effort.seconds)
    found = [(arrivals, each) for arrivals, own in answers.items() for each in own]
    return _joined(found, disturbances([each for runs in samples.values() for each in runs]))


def _joined(answers: Sequence[tuple[Arrivals, Answer]], notes: Sequence[str]) -> Answer:
    """Returns the worst of the answers at several loads, with a line for each."""
    if not answers:
        return "skipped", "The file records no speed to compare with."
    status = worst_status(each for _, (each, _) in answers)
    marked = len({each for _, (each, _) in answers}) > 1
    lines = [f"At {load}{f' ({each})' * marked}: {detail}" for load, (each, detail) in answers]
    return status, "\n".join(filter(None, [*lines, " ".join([*notes, _ADVICE.get(status, "")]).strip()]))


def _token_loads(batches: PromptBatches, policy: Policy, max_batch: int) -> list[Load]:
    """Returns batches for each entry of the policy. Only `coupled` promises AR's text when sampling."""
    sampled = all(entry.strategy.acceptance == "coupled" for entry in policy.entries)
    loads = [
        replace(each.load, max_tokens=min(each.load.max_tokens, _TOKEN_LIMIT))
        for entry in policy.entries
        if entry.min_batch <= max_batch
        for each in batches.take(entry.min_batch, _TOKEN_ROUNDS if entry.min_batch == 1 else 1)
    ]
    return loads if sampled else [replace(each, temperature=0.0, sampling=()) for each in loads]


def _compare_tokens(runner: BenchRunner, loads: Sequence[Load], target: ModelSource) -> Answer:
    if (acceptance := target.acceptance) is not None:
        return (
            "skipped",
            f"Not compared with AR's, since draws decide what is kept.\n{imposed_rates(acceptance)}",
        )
    tuned, plain = ([runner.run(name, load) for load in loads] for name in ("tuned", "ar"))
    found: dict[Difference, Agreement] = {}
    answers = 0
    for load, ours, theirs in zip(loads, tuned, plain, strict=True):
        agreements = compare_outputs(ours, theirs, partial(score_gap, runner.engine("ar"), load))
        found |= {replace(each, request=answers + each.request): agreements[each] for each in agreements}
        answers += len(load.prompts)
    agreement = worst(found.values())
    if agreement in ("equal", "near_tie"):
        tokens = sum(request.tokens for sample in plain for request in sample.requests)
        detail = f"{answers - len(found)} of {answers} answers ({tokens} tokens) equal AR's."
        if found:
            detail += " The others part at a near-tie, as deterministic=false permits."
        if target.quantize:
            detail += f" AR ran on the same weights, rounded to {target.quantize}, and not on the floats."
        return "pass", detail
    first = next(each for each in found if found[each] == agreement)
    where = f"Answer {first.request + 1} of {answers} leaves AR's at token {len(first.common) + 1}"
    detail = f"{where}: {first.tokens[0]}, not {first.tokens[1]}."
    if agreement == "diverged":
        return "fail", f'{detail} Load with mode="ar" until this is explained.'
    return "warn", f"{detail} That is no near-tie, but under deterministic=false sums have no fixed order."
