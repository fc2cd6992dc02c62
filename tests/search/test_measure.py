import random
import subprocess
import sys
import time
from dataclasses import replace

import psutil
import pytest

from ssd_runtime.outputs import Output, Round, Stats
from ssd_runtime.placement import Binding, Device
from ssd_tune.measure import Sample, alternate, interference, speedup, summarize


def output(arrival, first, *rounds):
    history = tuple(Round(time, tokens, 3, tokens - 1, True) for time, tokens in rounds)
    return Output("", [0] * (1 + sum(n for _, n in rounds)), "length", [], Stats(arrival, first, history))


def sample(speed):
    return Sample(1, (), 1.0, 1000, 1000 / speed)


def test_a_batch_is_timed_only_while_it_is_full():
    early = output(0, 1, (2, 4), (3, 2), (4, 1))
    late = output(0, 2, (3, 3), (4, 4), (9, 4))
    found = Sample.of_outputs([early, late], 2, 9.0, cold=True)
    assert (found.decode_tokens, found.decode_seconds, found.seconds_per_round) == (10, 2, 1)


def test_prefill_between_lone_requests_is_not_decoding():
    found = Sample.of_outputs([output(0, 5, (6, 4)), output(6, 20, (21, 1), (22, 1))], 1, 22.0, cold=True)
    speed = summarize([found])
    assert speed.tokens_per_second.value == 2
    assert (speed.ttft.p50, speed.ttft.p90) == (9.5, pytest.approx(13.1))  # linear, between 5 and 14
    assert speed.tpot.mean == (1 / 4 + 1) / 2
    assert (speed.tokens_per_round, speed.acceptance, speed.hit_rate) == (2, 3 / 5, 1)


def test_rounds_after_hits_and_misses_are_timed_apart_for_a_lone_request():
    rounds = [Round(time, 2, 3, 1, hit) for time, hit in [(9, None), (10, True), (13, False), (14, True)]]
    alone = [Output("", [0] * 9, "length", [], Stats(0, 1, tuple(rounds)))]
    assert Sample.of_outputs(alone, 1, 14, cold=False).hit_and_miss_seconds == (1, 3)
    assert Sample.of_outputs(alone * 2, 2, 14, cold=False).hit_and_miss_seconds is None


def test_an_output_of_one_token_has_no_decoding_speed():
    found = Sample.of_outputs([output(0, 1)], 1, 1.0, cold=True)
    assert (summarize([found]).tokens_per_second.value, summarize([found]).tpot) == (0, None)
    assert speedup([found, sample(6)], [found, sample(2)]).value == pytest.approx(3)


def test_intervals_hold_the_true_ratio_19_times_in_20_whatever_the_drift():
    rng, held = random.Random(0), 0
    for _ in range(400):
        drift = [1 + 0.1 * n for n in range(6)]
        ours, theirs = ([sample(v * d * rng.lognormvariate(0, 0.05)) for d in drift] for v in (20, 10))
        found = speedup(ours, theirs)
        held += found.low <= 2 <= found.high
        assert found.high < 2.6
    assert 0.91 <= held / 400 <= 0.98


def test_alternation_mirrors_its_order_and_starts_no_round_that_it_cannot_finish():
    calls = []
    contenders = {name: lambda number, name=name: calls.append(f"{name}{number}") for name in "ab"}
    results = alternate(contenders, 9, deadline=7, clock=lambda: len(calls))
    assert calls == ["a0", "b0", "b1", "a1", "a2", "b2"] and len(results["a"]) == 3


def test_our_own_children_are_no_disturbance_but_a_stranger_is(monkeypatch):
    spin = "import time\nprint(flush=True)\nwhile time.process_time() < 60: pass"
    with subprocess.Popen([sys.executable, "-c", spin], stdout=subprocess.PIPE) as child:
        try:
            child.stdout.readline()
            # The core's counter shows only the child, whatever else this machine is doing.
            spent = psutil.Process(child.pid).cpu_times
            monkeypatch.setattr(interference, "_busy_seconds", lambda cores: sum(spent()[:2]))
            monkeypatch.setattr(interference, "_FOREIGN_SHARE", 0.01)
            binding = Binding((Device("cpu", (0,), pin=True),))
            ours = interference.InterferenceMonitor(binding)
            monkeypatch.setattr(psutil.Process, "children", lambda self, recursive: [])
            strangers, until = interference.InterferenceMonitor(binding), sum(spent()[:2]) + 0.2
            while sum(spent()[:2]) < until:
                time.sleep(0.02)
            assert ours.disturbance() is None
            assert "other processes took" in strangers.disturbance()
        finally:
            child.kill()


def test_another_process_on_a_gpu_is_named(monkeypatch):
    monkeypatch.setattr(interference, "other_processes", lambda gpus, ours: {3: (111, 222)})
    binding = Binding((Device("cuda:3"),))
    assert "GPU 3 (pids 111, 222)" in interference.InterferenceMonitor(binding).disturbance()


def test_joules_per_token_count_only_the_metered_runs():
    run = Sample.of_outputs([output(0, 1, (2, 4), (3, 3))], 1, 3, cold=True)
    assert summarize([run]).joules_per_token is None
    assert summarize([replace(run, joules=20.0), run]).joules_per_token == 2.5
