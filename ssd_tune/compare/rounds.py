"""The prompts of each round of a comparison."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice

from ssd_runtime.checkpoint.locate import read_config
from ssd_runtime.checkpoint.tokenizer import Tokenizer
from ssd_runtime.frozen import FrozenConfig
from ssd_runtime.spec import ModelSource
from ssd_tune.measure import Load
from ssd_tune.search.evidence import Evidence, WorkloadSummary
from ssd_tune.settings.presets import preset_names
from ssd_tune.workloads import Prompt, Workload, WorkloadSettings, load_workload

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Round:
    prompts: tuple[Prompt, ...]
    load: Load


def choose_workload(given: WorkloadSettings | None, config: FrozenConfig) -> Workload:
    """By default, the one that was tuned for. A frozen file holds no prompts, so a user's own need naming."""
    evidence = Evidence.from_json(config.evidence)
    if given is not None or evidence is None:
        return load_workload(given or "mixed")
    tuned = evidence.workload
    workload = load_workload(tuned.name if tuned.name in preset_names("workload") else "mixed")
    if workload.digest != tuned.digest:
        logger.warning(
            "These are not the prompts that were tuned on (%s). To use those, add workload.path=FILE.",
            tuned.name,
        )
    return as_tuned(workload, tuned)


def as_tuned(workload: Workload, tuned: WorkloadSummary) -> Workload:
    """The same prompts, decoded as in the search."""
    return replace(
        workload, max_tokens=tuned.output_tokens, temperature=tuned.temperature, concurrency=tuned.concurrency
    )


class Dealer:
    """Deals a workload's prompts out to rounds, those that the search never saw first."""

    def __init__(self, workload: Workload, target: ModelSource) -> None:
        self.workload, self.tokenizer = workload, Tokenizer.find(target)
        self._vocabulary, self._random = read_config(target).vocabulary, target.weights == "random"

    def deal(self, concurrency: int, rounds: int) -> Sequence[Round]:
        workload, dealt = self.workload, []
        supply = cycle(workload.held_out + workload.search)
        for number in range(rounds):
            prompts = tuple(islice(supply, concurrency))
            load = Load(
                prompts=[prompt.token_ids(self.tokenizer, self._vocabulary) for prompt in prompts],
                max_tokens=workload.max_tokens,
                concurrency=concurrency,
                temperature=workload.temperature,
                seed=number * concurrency,
                ignore_eos=self._random,
                cold=True,
            )
            dealt.append(Round(prompts, load))
        return dealt
