"""Checks a frozen config on this machine: its hardware, its tokens, its speed and its limits."""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, product
from typing import Any, Literal

from ssd_runtime.errors import EngineError, InputError
from ssd_runtime.frozen import Opened, open_config, waivers
from ssd_runtime.hardware.probe import probe_machine
from ssd_runtime.spec import Options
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
from ssd_tune.compare.tokens import compare_tokens, token_loads
from ssd_tune.compare.traffic import ServedTraffic
from ssd_tune.measure import Load, Sample
from ssd_tune.measure.traffic import Arrivals
from ssd_tune.results.evidence import Evidence, Latency, Result
from ssd_tune.workloads import Workload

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
    claims = {
        Arrivals(each.speed.concurrency): _Claim(
            each,
            [batch.load for batch in batches.take(each.speed.concurrency, max(effort.runs, _MOST_RUNS))],
            spec.policy.at(each.speed.concurrency).varies,
        )
        for each in results
    }
    compared = token_loads(batches, spec.policy, spec.capacity.max_batch)
    timed = [load for claim in claims.values() for load in claim.loads]
    spec = sized_for(spec, [*compared, *timed], traffic.longest)
    assignment = place(spec, probe_machine(), opened.config.hardware)
    placed = {"tuned": (spec, assignment), "ar": (spec.without_draft(), assignment)}
    same_text = same_prompts and (spec.target.weights != "random" or spec.target.acceptance is not None)
    with closing(BenchRunner(placed, options)) as runner:
        note("Comparing tokens with AR's")
        try:
            tokens = compare_tokens(runner, compared, spec.target)
        except EngineError as error:
            tokens = "fail", f"The engine failed: {error}"
            runner.close()  # the timing starts afresh
        try:
            speed = _check_speeds(runner, claims, effort, tolerance, same_text, note)
            serve = partial(runner.serve, "tuned", capacity=opened.spec.capacity)
            latency = _check_limits(serve, traffic, limits, effort, note)
        except EngineError as error:
            speed = latency = "fail", f"The engine failed: {error}"
    if not limits_apply:
        latency = "skipped", "The limits are for the requests that were tuned on. Add workload.path=FILE."
    checks = [VerifyCheck("tokens", *tokens), VerifyCheck("speed", *speed), VerifyCheck("limits", *latency)]
    return checks if limits else checks[:2]


def _check_speeds(
    runner: BenchRunner,
    claims: Mapping[Arrivals, _Claim],
    effort: Effort,
    tolerance: float,
    same_text: bool,
    note: Callable[[str], None],
) -> Answer:
    """Times runs at each concurrency in alternation, and as many again wherever they cannot tell yet."""
    runs, wanted = _Runs(claims), effort.runs
    for undecided, deadline in runs.undecided(effort.seconds):
        for number, at in product(range(len(runs.samples[undecided[0]]), wanted), undecided):
            if time.monotonic() < deadline:
                note(f"Timing run {number + 1} at concurrency {at.concurrency}")
                runs.samples[at].append(runner.run("tuned", claims[at].loads[number]))
        for at in undecided:
            speed, varies = claims[at].result.speed, claims[at].varies
            runs.answers[at] = [judge_speed(runs.samples[at], speed, tolerance, same_text, varies)]
        if wanted >= _MOST_RUNS:
            break
        wanted = min(2 * wanted, _MOST_RUNS)
    return runs.conclusion(f"The tolerance is {tolerance:.0%}.")


def _check_limits(
    serve: Callable[[Load], Sample],
    traffic: ServedTraffic,
    limits: Sequence[Latency],
    effort: Effort,
    note: Callable[[str], None],
) -> Answer:
    """Serves the traffic at each load, and as much again wherever that cannot tell yet."""
    runs = _Runs(traffic.loads)
    for undecided, deadline in runs.undecided(effort.seconds):
        for at in undecided:
            note(f"Serving the traffic at {at}")
            sent = sum(len(each.requests) for each in runs.samples[at])
            load = traffic.load(at, max(sent, traffic.count(at, effort.runs)), sent)
            left = None if math.isinf(deadline) else deadline - time.monotonic()
            runs.samples[at].append(serve(replace(load, seconds=left)))
            runs.answers[at] = [judge_limit(runs.samples[at], limit) for limit in limits]
    return runs.conclusion()


class _Runs:
    """One check's samples at each load, and the answers that they have given so far."""

    def __init__(self, loads: Iterable[Arrivals]) -> None:
        self.samples: dict[Arrivals, list[Sample]] = {each: [] for each in loads}
        self.answers: dict[Arrivals, list[Answer]] = {}

    def undecided(self, seconds: float) -> Iterator[tuple[list[Arrivals], float]]:
        """Yields the loads that need runs, with a deadline: first all, then for `seconds` those in doubt."""
        loads, deadline = list(self.samples), math.inf
        while loads and time.monotonic() < deadline:
            yield loads, deadline
            loads = [at for at in loads if worst_status(s for s, _ in self.answers[at]) == "cannot tell"]
            deadline = min(deadline, time.monotonic() + seconds)

    def conclusion(self, *notes: str) -> Answer:
        """Returns the worst of the answers, with a line for each."""
        found = [(at, *answer) for at, answers in self.answers.items() for answer in answers]
        if not (statuses := {status for _, status, _ in found}):
            return "skipped", "The file records no speed to compare with."
        lines = [f"At {at}{f' ({own})' if len(statuses) > 1 else ''}: {detail}" for at, own, detail in found]
        status, disturbed = worst_status(statuses), disturbances(list(chain(*self.samples.values())))
        last = " ".join([*notes, *disturbed, _ADVICE.get(status, "")]).strip()
        return status, "\n".join(filter(None, [*lines, last]))
