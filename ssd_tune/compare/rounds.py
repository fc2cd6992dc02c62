"""The prompts of each round of a comparison."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from ssd_runtime.checkpoint.tokenizer import Tokenizer
from ssd_runtime.frozen import FrozenConfig
from ssd_runtime.spec import ModelSource
from ssd_tune.measure import Load
from ssd_tune.measure.prompts import cycled
from ssd_tune.results.evidence import Evidence, WorkloadSummary
from ssd_tune.settings.presets import preset_names
from ssd_tune.workloads import Prompt, Workload, WorkloadSettings, load_workload
from ssd_tune.workloads.fitting import fit_workload

logger = logging.getLogger(__name__)
DEFAULT_ROUNDS = 6
_FIRST_SET_SIZE = 24  # of the built-in sets that the first release tuned on


@dataclass(frozen=True)
class PromptBatch:
    prompts: tuple[Prompt, ...]
    load: Load


def choose_workload(given: WorkloadSettings | None, config: FrozenConfig) -> Workload:
    """Returns the given workload, or else the built-in one that was tuned for. The file holds no prompts.

    The prompts that were tuned on are decoded and arrive as they did then, but for settings that are given.
    """
    evidence = Evidence.from_json(config.evidence)
    if evidence is None:
        return load_workload(given or "mixed")
    tuned = evidence.workload
    chosen = given or (tuned.name if tuned.name in preset_names("workload") else "mixed")
    workload = (
        load_workload(chosen) if given and given.path else load_workload(chosen, set_size=_FIRST_SET_SIZE)
    )
    if workload.digest != tuned.digest and not (given and given.path):
        workload = load_workload(chosen)
    if given:
        return as_tuned(workload, tuned, given.given) if workload.digest == tuned.digest else workload
    if workload.digest != tuned.digest:
        logger.warning(
            "These are not the prompts that were tuned on (%s). To use those, add workload.path=FILE.",
            tuned.name,
        )
    return as_tuned(workload, tuned)


def as_tuned(workload: Workload, tuned: WorkloadSummary, given: Collection[str] = ()) -> Workload:
    """Returns the same prompts with the search's settings. The first release read none from a row."""
    own = tuple(name for name in workload.from_rows if name in tuned.from_rows)
    rate = (
        ()
        if "concurrency" in given
        else tuple(each for each in tuned.rate if each != "trace" or workload.timed)
    )
    return replace(
        workload,
        max_tokens=workload.max_tokens if "max_tokens" in (*own, *given) else tuned.output_tokens,
        temperature=workload.temperature if "temperature" in (*own, *given) else tuned.temperature,
        concurrency=workload.concurrency if "concurrency" in given else tuned.concurrency,
        rate=workload.rate or rate,
        from_rows=own,
    )


class PromptBatches:
    """Splits a workload's held-out prompts into batches, one for each run."""

    def __init__(self, workload: Workload, target: ModelSource, max_tokens: int = 0) -> None:
        """`max_tokens` cuts the answers, as a search may have."""
        self.workload, self.tokenizer = workload, Tokenizer.find(target)
        self.prompts, sources = fit_workload(workload, target)
        self._held_out = sources[len(self.prompts.search) :]
        self.max_tokens = min(max_tokens or self.prompts.max_tokens, self.prompts.max_tokens)

    def take(self, concurrency: int, rounds: int) -> Sequence[PromptBatch]:
        return [
            PromptBatch(
                tuple(cycled(self._held_out, each * concurrency, concurrency)),
                self.prompts.for_confirming(each, concurrency, self.max_tokens, cold=True),
            )
            for each in range(rounds)
        ]
