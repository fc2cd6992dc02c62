"""How a search stops, and what it tells vLLM's users."""

import json
import shlex
import signal
from dataclasses import replace

import pytest

from ssd_runtime.policy import Policy, PolicyEntry, Strategy
from ssd_runtime.spec import Capacity
from ssd_tune.search.interrupts import Interrupts
from ssd_tune.search.passes.freeze.verdict import vllm_flags
from support.simulated_runner import SHARED, SPLIT


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_only_the_first_signal_interrupts(number):
    seen = []
    before = signal.signal(number, lambda *_: seen.append(number))
    try:
        with Interrupts().installed():
            with pytest.raises(KeyboardInterrupt):
                signal.raise_signal(number)
            signal.raise_signal(number)  # while the results are being written
        assert not seen
        signal.raise_signal(number)
        assert seen == [number]
    finally:
        signal.signal(number, before)


def test_vllm_flags_carry_the_winner():
    spec = replace(
        SHARED.spec,
        target=replace(SHARED.spec.target, name="my models/it's big"),
        capacity=Capacity(max_batch=16, max_context=2048),
        policy=Policy((PolicyEntry(1, Strategy("sd", 5)), PolicyEntry(4, Strategy("ar")))),
    )
    plain = ["vllm", "serve", "my models/it's big", "--tensor-parallel-size", "1"]
    plain += ["--max-num-seqs", "16", "--max-model-len", "2048"]
    *words, speculation = shlex.split(vllm_flags(spec))
    assert words == [*plain, "--speculative-config"]
    assert json.loads(speculation) == {"method": "draft_model", "model": "draft", "num_speculative_tokens": 5}
    assert shlex.split(vllm_flags(spec.without_draft())) == plain
    assert vllm_flags(replace(SPLIT.spec, policy=Policy.always(Strategy("ssd")))) is None
