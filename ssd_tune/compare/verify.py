"""Checks a frozen config on this machine: its hardware, its tokens and its speed."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

from ssd_runtime.errors import EngineError, InputError
from ssd_runtime.frozen import Opened, open_config, waivers
from ssd_runtime.hardware.probe import probe_machine
from ssd_runtime.policy import Policy
from ssd_runtime.spec import Options
from ssd_tune.compare.rounds import PromptBatches, as_tuned, recorded_speeds, usual_rounds
from ssd_tune.compare.runner import BenchRunner, disturbances, place, sized_for
from ssd_tune.measure import Load, Speed, summarize
from ssd_tune.measure.equality import Agreement, Difference, compare_outputs, score_gap, worst
from ssd_tune.results.evidence import Evidence
from ssd_tune.workloads import Workload

VerifyStatus = Literal["pass", "warn", "fail", "skipped"]
Answer = tuple[VerifyStatus, str]
_TOKEN_ROUNDS, _TOKEN_LIMIT = 3, 64


@dataclass(frozen=True)
class VerifyCheck:
    name: Literal["machine", "tokens", "speed"]
    status: VerifyStatus
    detail: str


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
    rounds: int | None,
    tolerance: float,
    options: Options,
    note: Callable[[str], None],
) -> list[VerifyCheck]:
    spec, evidence = opened.spec, Evidence.from_json(opened.config.evidence)
    workload = as_tuned(workload, evidence.workload) if evidence else workload
    batches, recorded = PromptBatches(workload, spec.target), recorded_speeds(opened.config)
    counts = {each.concurrency: rounds or usual_rounds(recorded, each.concurrency) for each in recorded}
    timed = [[each.load for each in batches.take(size, count)] for size, count in counts.items()]
    compared = _token_loads(batches, spec.policy, spec.capacity.max_batch)
    spec = sized_for(spec, [*compared, *(load for loads in timed for load in loads)])
    assignment = place(spec, probe_machine(), opened.config.hardware)
    placed = {"tuned": (spec, assignment), "ar": (spec.without_draft(), assignment)}
    with closing(BenchRunner(placed, options)) as runner:

        def speed() -> Answer:
            samples = [[runner.run("tuned", load) for load in loads] for loads in timed]
            same_prompts = evidence is not None and evidence.workload.digest == workload.digest
            status, detail = check_speed(list(map(summarize, samples)), recorded, tolerance, same_prompts)
            return status, " ".join([detail, *disturbances([each for some in samples for each in some])])

        note("Comparing tokens with AR's")
        tokens = _answer(runner, lambda: _compare_tokens(runner, compared))
        note("Measuring speed")
        return [VerifyCheck("tokens", *tokens), VerifyCheck("speed", *_answer(runner, speed))]


def _answer(runner: BenchRunner, question: Callable[[], Answer]) -> Answer:
    try:
        return question()
    except EngineError as error:
        runner.close()  # the next question starts afresh
        return "fail", f"The engine failed: {error}"


def _token_loads(batches: PromptBatches, policy: Policy, max_batch: int) -> list[Load]:
    """Returns batches for each entry of the policy. Only `coupled` promises AR's text when sampling."""
    sampled = all(entry.strategy.acceptance == "coupled" for entry in policy.entries)
    temperature = batches.workload.temperature if sampled else 0.0
    return [
        replace(each.load, max_tokens=min(each.load.max_tokens, _TOKEN_LIMIT), temperature=temperature)
        for entry in policy.entries
        if entry.min_batch <= max_batch
        for each in batches.take(entry.min_batch, _TOKEN_ROUNDS if entry.min_batch == 1 else 1)
    ]


def _compare_tokens(runner: BenchRunner, loads: Sequence[Load]) -> Answer:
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
        return "pass", detail
    first = next(each for each in found if found[each] == agreement)
    where = f"Answer {first.request + 1} of {answers} leaves AR's at token {len(first.common) + 1}"
    detail = f"{where}: {first.tokens[0]}, not {first.tokens[1]}."
    if agreement == "diverged":
        return "fail", f'{detail} Load with mode="ar" until this is explained.'
    return "warn", f"{detail} That is no near-tie, but under deterministic=false sums have no fixed order."


def check_speed(
    measured: Sequence[Speed], recorded: Sequence[Speed], tolerance: float, same_prompts: bool
) -> Answer:
    """Checks measured speeds against the recorded ones. On other prompts, only a round's time counts."""
    if not recorded:
        return "skipped", "The file records no speed to compare with."
    parts, holds = [], True
    for now, then in zip(measured, recorded, strict=True):
        speed, expected = now.tokens_per_second.value, then.tokens_per_second.value
        if not same_prompts:
            expected *= (now.tokens_per_round or 1) / (then.tokens_per_round or 1)
        holds &= speed >= (1 - tolerance) * expected
        change = f" ({speed / expected - 1:+.0%})" if expected else ""
        found = now.tokens_per_second.text()
        parts.append(f"At concurrency {now.concurrency}: {found} tok/s against {expected:.1f}{change}.")
    if not same_prompts:
        parts.append("The recorded speed is scaled to these prompts' tokens per round.")
    parts.append(f"The tolerance is {tolerance:.0%}.")
    if not holds:
        parts.append("Stop other work on the devices, or retune with `ssd-tune search from=FILE`.")
    return "pass" if holds else "fail", " ".join(parts)
