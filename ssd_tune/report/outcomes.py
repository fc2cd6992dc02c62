"""For each concurrency: what won, by how much, how sure that is, and whether the limits hold."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import geometric_mean

from ssd_runtime.policy import MODES
from ssd_runtime.wording import counted
from ssd_tune.measure import Interval
from ssd_tune.report.rows import Row, rows_at
from ssd_tune.results.evidence import Contender, Evidence, Result
from ssd_tune.wording import number, printable, times

_CLOSE = 1.2  # the wall clock is said to agree only if its interval stays within this factor


@dataclass(frozen=True)
class Outcome:
    evidence: Evidence
    concurrency: int
    rows: Sequence[Row]
    winner: Row

    @property
    def gain(self) -> Interval | None:
        """Over AR. None if the winner is AR's own row, or if AR was not measured."""
        speedup = self.winner.result.speedup
        is_own = self.winner.shared_with == "ar" or (speedup and speedup.value == 1)
        return None if self._is_plain and is_own else speedup

    @property
    def _is_plain(self) -> bool:
        return self.winner.contender.policy.at(self.concurrency).mode == "ar"

    @property
    def certainty(self) -> str:
        gain = self.gain
        if gain is None:
            text = "no gain over AR" if self._is_plain else "AR was not measured"
        elif self.winner.result.speed.basis == "predicted":
            text = "predicted, not measured"
        elif gain.low is None or gain.high is None:
            text = "too few samples to tell"
        elif gain.low <= 1 <= gain.high:
            text = "not clearly faster than AR"
        else:
            clearly = "clearly " if self.evidence.confirmed else ""
            text = f"{clearly}{'faster' if gain.low > 1 else 'slower'} than AR"
        return text if self.evidence.confirmed else f"{text}, unconfirmed"

    @property
    def objective(self) -> str:
        """The objective's name, if its value is not the decoding speed."""
        differs = any(
            row.result.objective and number(row.result.objective) != number(_speed(row.result))
            for row in self.rows
        )
        return printable(self.evidence.objective.partition(",")[0], 40) if differs else ""

    @property
    def wall_clock(self) -> str:
        check = self.winner.result.wall_clock
        if check is None:
            is_served = any(each.measured and each.simulated for each in self.winner.contender.loads)
            return "see the measured rows under load" if is_served else "not checked"
        counts = f"{counted(check.requests, 'request')} and {counted(check.tokens, 'token')}"
        figures = f"{check.ratio.text(2, '× the estimate')} over {counts}"
        if check.agrees:
            is_close = (check.ratio.low or 0) > 1 / _CLOSE and (check.ratio.high or _CLOSE) < _CLOSE
            return f"{'agrees' if is_close else 'cannot tell'}, at {figures}"
        if check.followed:
            return f"disagrees, at {figures}, so the speed shown follows the clock"
        return f"disagrees, at {figures}, and there was no time to repeat it"

    @property
    def tile_gain(self) -> str:
        gains = self.evidence.tile_gains
        if gains is None:
            default = next((row for row in self.rows if row.contender.role == "winner_default_tiles"), None)
            if default is None or not _speed(default.result):
                return "not timed"
            gain = Interval(_speed(self.winner.result) / _speed(default.result))
        elif not gains:
            return "none, as it runs on the default tiles"
        else:
            gain = gains[min(self.winner.contender.results.index(self.winner.result), len(gains) - 1)]
        if gain.low is None or gain.high is None or gain.low == gain.high:
            return "none" if gain.value <= 1 else f"{times(gain.value)}, with no interval"
        return gain.text(2, "×") if gain.low > 1 else f"none, at {gain.text(2, '×')}"

    @property
    def chain_gain(self) -> str | None:
        """What the winner gains over the best fixed chain. None if it is one, or none was timed."""
        if (gain := self.winner.result.over_chain) is None:
            return None
        return gain.text(2, "×") + ("" if (gain.low or 0) > 1 else ", which is no clear gain")

    def reason(self, row: Row) -> str | None:
        """Returns why a row that is faster than the winner did not win."""
        ours, theirs = self.winner, row
        if round(_speed(theirs.result), 1) <= round(_speed(ours.result), 1):
            return None
        if row.contender.meets_limits is False and any(each.speed.samples for each in row.contender.results):
            found = [(str(load.arrivals), load.latencies) for load in row.contender.loads] or [
                (f"concurrency {result.speed.concurrency}", result.latencies)
                for result in row.contender.results
            ]
            missed = {
                f"the limit on {each.label} at {where}": seconds / each.limit
                for where, latencies in found
                for each in latencies
                if (seconds := each.value or 0) > each.limit
            }
            worst = max(missed, key=missed.__getitem__, default="a limit")
            return f"it {'is further over' if ours.contender.meets_limits is False else 'misses'} {worst}"
        if (theirs.limits, ours.limits) == ("not timed", "met"):
            return "it was not timed against the limits"
        if row.result.speed.basis == "predicted":
            return "its speed is only predicted"
        is_behind = _under_load(row.contender) < _under_load(ours.contender)
        if is_behind or self._score(theirs.result) < self._score(ours.result):
            return f"it is behind in {printable(self.evidence.objective.partition(',')[0], 40)}"
        same_engine = all(
            getattr(ours.contender, n) == getattr(row.contender, n) for n in ("placement", "draft")
        )
        if not same_engine and self._overall(row.contender) < self._overall(ours.contender):
            return "one engine serves every concurrency, and over all of them it is behind"
        first, second = ours.result.speed.tokens_per_second, theirs.result.speed.tokens_per_second
        if (second.low or second.value / 1.02) > (first.high or first.value):
            return "it was behind when the winner was chosen"
        simpler = self._complexity(ours.contender) < self._complexity(row.contender)
        return "a tie goes to the simpler config" if simpler else "the two are tied within their errors"

    def _score(self, result: Result) -> float:
        per_device = "per device" in self.evidence.objective
        return result.objective or (result.tokens_per_second_per_device if per_device else _speed(result))

    def _overall(self, contender: Contender) -> float:
        return geometric_mean(max(self._score(each), 1e-12) for each in contender.results)

    def _complexity(self, contender: Contender) -> tuple[int, ...]:
        strategy = contender.policy.at(self.concurrency)
        mode = MODES.index(strategy.mode)
        return mode, contender.placement.devices, strategy.varies, strategy.lookahead


def _speed(result: Result) -> float:
    return result.speed.tokens_per_second.value


def _under_load(contender: Contender) -> float:
    """Returns the simulator's score of the whole policy, or 0 if it gave none."""
    values = [each.objective for each in contender.loads if each.objective]
    return contender.capacity or (geometric_mean(values) if values else 0.0)


def outcomes(evidence: Evidence) -> list[Outcome]:
    tables = {each: rows_at(evidence, each) for each in evidence.workload.concurrency}
    return [
        Outcome(evidence, concurrency, rows, row)
        for concurrency, rows in tables.items()
        for row in rows
        if row.contender.role == "winner"
    ]
