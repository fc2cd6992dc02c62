"""A contender at one concurrency, in the words that the page and the terminal share."""

from dataclasses import dataclass, replace

from ssd_runtime.spec import SELF_DRAFT
from ssd_runtime.wording import counted
from ssd_tune.measure import Speed
from ssd_tune.report.loads import LimitStatus, against_limit, behind, requests_of
from ssd_tune.results.evidence import INT8_SUFFIX, ROLE_NAMES, Contender, Evidence, Latency, Result, Role
from ssd_tune.results.service import UnderLoad
from ssd_tune.wording import number, percent


@dataclass(frozen=True)
class Row:
    contender: Contender
    result: Result
    setting: str
    """The strategy at this concurrency, and its draft where that tells rows apart."""
    shared_with: Role | None
    ttft_shared_with: Role | None

    @property
    def name(self) -> str:
        return ROLE_NAMES[self.contender.role]

    @property
    def basis(self) -> str:
        """Where the speed comes from."""
        speed = self.result.speed
        timed = "by the clock" if speed.samples else "from the trials"
        text = {"clock": timed, "replay": "replayed", "predicted": "predicted"}[speed.basis]
        return f"{text}, shared with {ROLE_NAMES[self.shared_with]}" if self.shared_with else text

    @property
    def counts(self) -> str:
        return counts_of(self.result.speed)

    @property
    def proposals(self) -> str | None:
        """What a round holds, if proposals vary in size."""
        speed = self.result.speed
        if not self.contender.policy.at(speed.concurrency).varies or not speed.rows_per_round:
            return None
        copied = f", with {percent(speed.copied)} of the tokens copied" if speed.copied else ""
        return f"{number(speed.tokens_per_round)} tokens from {number(speed.rows_per_round)} rows{copied}"

    def status(self, latency: Latency) -> LimitStatus:
        if latency.met is None or (not self.result.speed.requests and latency.simulated is None):
            return "not timed"
        return "met" if latency.met else "missed"

    @property
    def limits(self) -> LimitStatus | None:
        """None if there are none. A record of the first release has one answer for all concurrencies."""
        if statuses := {self.status(each) for each in self.result.latencies}:
            return "missed" if "missed" in statuses else "not timed" if "not timed" in statuses else "met"
        if self.contender.meets_limits is None or self.contender.loads:
            return None
        if not self.result.speed.samples:
            return "not timed"
        return "met" if self.contender.meets_limits else "missed"

    def against_limit(self, latency: Latency) -> str:
        return against_limit(latency if self.result.speed.requests else replace(latency, measured=None))

    @property
    def load(self) -> UnderLoad | None:
        """Its whole policy, serving the traffic at this concurrency."""
        loads = self.contender.loads
        return next(
            (each for each in loads if each.arrivals.concurrency == self.result.speed.concurrency), None
        )

    @property
    def requests(self) -> str:
        if self.load and self.load.simulated:
            return behind(self.load)
        return requests_of(self.result.speed.requests, self.result.latencies)


def counts_of(speed: Speed) -> str:
    """Returns what a speed rests on. A record of the first release counts only runs."""
    counts = (speed.prompts, "prompt"), (speed.tokens, "token"), (speed.rounds, "round")
    known = [each for each in counts if each[0]] or [(speed.samples, "run")]
    return ", ".join(counted(*each) for each in known)


def rows_at(evidence: Evidence, concurrency: int) -> list[Row]:
    drafts_differ = len({each.draft for each in evidence.contenders} - {None}) > 1
    rows: list[Row] = []
    for contender in evidence.contenders:
        strategy = contender.policy.at(concurrency)
        setting, draft = strategy.label, contender.draft if strategy.uses_draft else None
        if draft and (drafts_differ or draft.startswith(f"{SELF_DRAFT} (")):
            setting += f", {draft.rpartition('/')[2]}"
        elif draft and draft.endswith(INT8_SUFFIX):
            setting += ", int8"
        for result in contender.results:
            if result.speed.concurrency == concurrency:
                # The first release copied figures and did not say so.
                earlier = {row.contender.role: row.result.speed for row in rows}
                copied = next((role for role, speed in earlier.items() if speed == result.speed), None)
                waits = (
                    role for role, speed in earlier.items() if speed.ttft and speed.ttft == result.speed.ttft
                )
                shared = result.shared_with or copied
                rows.append(Row(contender, result, setting, shared, None if shared else next(waits, None)))
    return rows
