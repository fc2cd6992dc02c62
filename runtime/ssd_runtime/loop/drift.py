"""Notices when live traffic is no longer what a config was tuned for."""

import logging

from ssd_runtime.spec import TunedRange

log = logging.getLogger(__name__)

WINDOW = 500
"""Decode steps between checks. Acceptance over that many is known to about 0.02."""
ACCEPTANCE_MARGIN = 0.15
LOAD_MARGIN = 1.5


class DriftMonitor:
    def __init__(self, tuned: TunedRange | None) -> None:
        self._tuned = tuned
        self.reason: str | None = None
        self._steps = self._load = self._accepted = self._verified = 0

    def observe(self, load: int, accepted: int, rejections: int) -> None:
        """Records one decode step. `load` counts the requests that run or wait."""
        self._steps += 1
        self._load += load
        self._accepted += accepted
        self._verified += accepted + rejections
        if self._steps == WINDOW:
            reason = self._drift_reason()
            if reason and not self.reason:
                log.warning("It is time to retune: %s. Run ssd-tune search on current prompts.", reason)
            self.reason = reason
            self._steps = self._load = self._accepted = self._verified = 0

    def _drift_reason(self) -> str | None:
        tuned = self._tuned
        if tuned is None:
            return None
        # Once raised, the alarm needs a clear return, so traffic at the edge logs one line.
        margin, factor = (ACCEPTANCE_MARGIN / 2, 1.25) if self.reason else (ACCEPTANCE_MARGIN, LOAD_MARGIN)
        load = self._load / self._steps
        if not tuned.min_batch / factor <= load <= tuned.max_batch * factor:
            return f"the batch size averages {load:.1f}, not the tuned {tuned.min_batch} to {tuned.max_batch}"
        if tuned.acceptance is not None and self._verified >= WINDOW // 2:
            acceptance = self._accepted / self._verified
            if abs(acceptance - tuned.acceptance) > margin:
                return f"acceptance is {acceptance:.0%}, not the tuned {tuned.acceptance:.0%}"
        return None
