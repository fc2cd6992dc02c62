"""The trace pass: the target answers search prompts once, and each draft ranks those answers."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from pydantic import TypeAdapter

from ssd_runtime.policy import Strategy
from ssd_runtime.speculation.trace import DraftTrace
from ssd_tune.cache import PassCache
from ssd_tune.measure import Load
from ssd_tune.measure.prompts import Ids, Prompts
from ssd_tune.search.rig import Rig
from ssd_tune.search.site import Setup, Site

ENOUGH_TOKENS = 6000
"""Tokens per round is then known to about 1.5%, and its ratio between draft lengths much better."""
_LONGEST_OUTPUT, _SHORTEST_OUTPUT = 256, 32
_TARGET_SHARE = 0.8  # the drafts' passes take the rest
_OUTPUTS = TypeAdapter(list[DraftTrace])


class TracePass:
    def __init__(
        self, rig: Rig, prompts: Prompts, cache: PassCache, keys: Mapping[str, object], seconds: float
    ) -> None:
        """`keys` holds, by draft, all that its trace depends on but for the numerics."""
        self._rig, self._prompts, self._cache, self._keys = rig, prompts, cache, keys
        self._seconds = seconds
        self._load: Load | None = None
        self._answers: list[Sequence[int]] = []

    @property
    def ran_target(self) -> bool:
        return self._load is not None

    def trace(self, site: Site, host: Site) -> list[DraftTrace]:
        """For the draft of `site`. The target runs on `host`, once for all drafts."""
        key = [self._keys[site.draft or ""], host.spec.numerics, host.placement.ranks]
        cached = self._cache.get("trace", key)
        # A trace that a much smaller budget cut short is made again.
        if cached is not None and (cached["whole"] or 2 * cached["seconds"] >= self._seconds):
            return _OUTPUTS.validate_python(cached["outputs"])
        load = self._load = self._load or self._answer(host)
        outputs = self._rig.trace(site, load, self._answers)
        entry = {"outputs": outputs, "seconds": self._seconds, "whole": self._has_enough()}
        self._cache.put("trace", key, entry)
        return outputs

    def _has_enough(self) -> bool:
        return (
            len(self._answers) == len(self._prompts.search) or sum(map(len, self._answers)) >= ENOUGH_TOKENS
        )

    def _answer(self, host: Site) -> Load:
        """Plain decoding in batches, each as large as the measured costs leave time for."""
        rig, prompts, most = self._rig, self._prompts, host.spec.capacity.max_batch
        rig.load(host)
        deadline = rig.now() + _TARGET_SHARE * self._seconds
        step, prefill = self._probe(host)
        length = min(prompts.max_tokens, _LONGEST_OUTPUT)
        length = min(length, max(_SHORTEST_OUTPUT, int((deadline - rig.now()) / 3 / step)))
        self._answers, correction = [], 1.0

        def cost(batch: Sequence[Ids]) -> float:
            """A row costs about what a prompt's token does, and the first few come free with the pass."""
            return prefill * sum(map(len, batch)) + length * max(step, len(batch) * prefill)

        while not self._has_enough():
            first, start = len(self._answers), rig.now()
            batches = (prompts.search[first : first + count] for count in range(1, most + 1))
            count = sum(correction * cost(batch) < deadline - start for batch in batches)
            if first and count < 2:
                break
            load = prompts.for_trace(first, max(2, count), length)
            sample = rig.run(Setup(host, Strategy("ar"), load.concurrency), load)
            self._answers += [request.token_ids for request in sample.requests]
            correction = (rig.now() - start) / cost(load.prompts)  # the probe met cold memory
        return prompts.for_trace(0, len(self._answers), length)

    def _probe(self, host: Site) -> tuple[float, float]:
        """Seconds for a pass, and for a token of a prompt."""
        load = replace(self._prompts.for_trace(0, 1, min(4, self._prompts.max_tokens)), ignore_eos=True)
        sample = self._rig.run(Setup(host, Strategy("ar"), 1), load)
        return sample.seconds_per_round, sample.requests[0].first_token_seconds / len(load.prompts[0])
