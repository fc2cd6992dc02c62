"""Does a frozen config still hold here? Three questions, each answered apart."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from ssd_runtime.engine import Engine
from ssd_runtime.errors import EngineError, InputError
from ssd_runtime.frozen import Opened, open_config, waivers
from ssd_runtime.hardware.probe import probe_machine
from ssd_runtime.policy import Policy
from ssd_runtime.spec import Options
from ssd_tune.compare.lineup import Lineup, disturbances, place, sized_for
from ssd_tune.compare.rounds import Dealer, as_tuned, recorded_speeds, usual_rounds
from ssd_tune.measure import Load, Speed, summarize
from ssd_tune.results.evidence import Evidence
from ssd_tune.search.agreement import NEAR_TIE
from ssd_tune.workloads import Workload

Status = Literal["pass", "fail", "skipped"]
Answer = tuple[Status, str]
_TOKEN_ROUNDS, _TOKEN_LIMIT = 3, 64


@dataclass(frozen=True)
class Check:
    name: Literal["machine", "tokens", "speed"]
    status: Status
    detail: str


def check_machine(path: Any, **selection: Any) -> tuple[Check, Opened | None]:
    """Also opens the config with every check waived, where it can run at all, for the other questions."""
    try:
        opened = open_config(path, **selection)
    except (InputError, EngineError) as error:
        failed = Check("machine", "fail", str(error))
    else:
        waived = [name for name in selection["allow"] if name != "random_weights"]
        detail = f"The file loads here. It was tuned on {opened.config.hardware}."
        return Check("machine", "pass", detail + f" Waived: {', '.join(waived)}." * bool(waived)), opened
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
) -> list[Check]:
    """The tokens and the speed, on one engine."""
    spec, evidence = opened.spec, Evidence.from_json(opened.config.evidence)
    workload = as_tuned(workload, evidence.workload) if evidence else workload
    dealer, recorded = Dealer(workload, spec.target), recorded_speeds(opened.config)
    counts = {each.concurrency: rounds or usual_rounds(recorded, each.concurrency) for each in recorded}
    timed = [[each.load for each in dealer.deal(level, count)] for level, count in counts.items()]
    compared = _token_loads(dealer, spec.policy, spec.capacity.max_batch, spec.numerics.deterministic)
    spec = sized_for(spec, [*compared, *(load for level in timed for load in level)])
    assignment = place(spec, probe_machine(), opened.config.hardware)
    with Lineup({"tuned": (spec, assignment), "ar": (spec.without_draft(), assignment)}, options) as lineup:

        def speed() -> Answer:
            samples = [[lineup.run("tuned", load) for load in level] for level in timed]
            same_prompts = evidence is not None and evidence.workload.digest == workload.digest
            status, detail = judge_speed(list(map(summarize, samples)), recorded, tolerance, same_prompts)
            return status, " ".join([detail, *disturbances([each for level in samples for each in level])])

        note("Comparing tokens with AR's")
        tokens = _answer(lineup, lambda: _compare_tokens(lineup, compared))
        note("Measuring speed")
        return [Check("tokens", *tokens), Check("speed", *_answer(lineup, speed))]


def _answer(lineup: Lineup, question: Callable[[], Answer]) -> Answer:
    try:
        return question()
    except EngineError as error:
        lineup.close()  # the next question starts afresh
        return "fail", f"The engine failed: {error}"


def _token_loads(dealer: Dealer, policy: Policy, max_batch: int, deterministic: bool) -> list[Load]:
    """A batch for each entry of the policy. Only `coupled` promises AR's text when sampling."""
    sampled = deterministic and all(entry.strategy.acceptance == "coupled" for entry in policy.entries)
    temperature = dealer.workload.temperature if sampled else 0.0
    return [
        replace(each.load, max_tokens=min(each.load.max_tokens, _TOKEN_LIMIT), temperature=temperature)
        for entry in policy.entries
        if entry.min_batch <= max_batch
        for each in dealer.deal(entry.min_batch, _TOKEN_ROUNDS if entry.min_batch == 1 else 1)
    ]


def _compare_tokens(lineup: Lineup, loads: Sequence[Load]) -> Answer:
    tuned = [request.token_ids for load in loads for request in lineup.run("tuned", load).requests]
    plain = [request.token_ids for load in loads for request in lineup.run("ar", load).requests]
    asked = [(load, index) for load in loads for index in range(len(load.prompts))]
    ties = 0
    for number, (ours, theirs) in enumerate(zip(tuned, plain, strict=True)):
        if ours == theirs:
            continue
        pairs = enumerate(zip((*ours, None), (*theirs, None), strict=False))
        at, rivals = next((at, pair) for at, pair in pairs if pair[0] != pair[1])
        if not _near_tie(lineup.engine("ar"), *asked[number], theirs[:at], rivals):
            return "fail", (
                f"Answer {number + 1} of {len(plain)} leaves AR's at token {at + 1}: {rivals[0]}, not "
                f'{rivals[1]}. Load with mode="ar" until this is explained.'
            )
        ties += 1
    detail = f"{len(plain) - ties} of {len(plain)} answers ({sum(map(len, plain))} tokens) equal AR's."
    return "pass", detail + " The others part at a near-tie, as deterministic=false permits." * bool(ties)


def _near_tie(
    engine: Engine, load: Load, index: int, common: Sequence[int], rivals: Sequence[int | None]
) -> bool:
    if engine.spec.numerics.deterministic:
        return False
    params = replace(load.params(index), max_tokens=1, logprobs=5)
    (output,) = engine.generate([[*load.prompts[index], *common]], params)
    top = dict(output.logprobs[0].top) if output.logprobs else {}
    scores = [top[token] for token in rivals if token in top]
    return len(scores) == 2 and abs(scores[0] - scores[1]) <= NEAR_TIE


def judge_speed(
    measured: Sequence[Speed], recorded: Sequence[Speed], tolerance: float, same_prompts: bool
) -> Answer:
    """Other prompts are accepted at another rate, so with those only the time of a round is compared."""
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
