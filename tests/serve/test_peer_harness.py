"""The peers benchmark's own logic, on stand-in engines of known speed."""

from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from benchmarks import searches
from benchmarks.peers.__main__ import verdicts
from benchmarks.peers.comparisons import PLAIN, TUNED, Comparison, Contender
from benchmarks.peers.report import END, START, Report
from benchmarks.peers.results import Results
from benchmarks.peers.runners import Run, Runner
from benchmarks.peers.stages import Sizes, Stage
from benchmarks.peers.timing import run_missing, sweep
from benchmarks.quantised import memory, quality
from ssd_runtime import EngineError, InputError
from ssd_tune.measure.quality import Divergence

DECODE = Stage("decode", [[[1, 2, 3, 4]], [[5, 6, 7, 8]]], 9, plain_tokens=3)
PREFILL = Stage("prefill", [[[1] * 4]], 1)


class StandIn(Runner):
    """Runs at the speed that `speed()` gives at the time, and reads prompts ten times as fast."""

    version = "1"

    def __init__(self, speed):
        self.speed = speed

    def generate(self, prompts, max_tokens):
        speed, read, later = self.speed(), sum(map(len, prompts)), (max_tokens - 1) * len(prompts)
        return Run(read, later + len(prompts), (read / 10 + later) / speed, later, later / speed, ["text"])


def steady(name, speed, speculates=False):
    return Contender(name, lambda _: StandIn(lambda: speed), speculates=speculates)


def raising(error):
    def start(setting):
        raise error

    return start


def race(file, comparisons, tuned=40, key="key"):
    results = Results(key, "bf16", "a config").resumed(file)
    run_missing(comparisons, steady(TUNED, tuned, True), steady(PLAIN, tuned / 2), results, file)
    return results


def llama(drafted=25):
    peers = [steady("llama.cpp, plain", 10), steady("llama.cpp, with a draft", drafted, True)]
    return Comparison("decode", peers, [DECODE])


def test_each_step_of_a_sweep_builds_on_the_last_while_the_machine_slows():
    slowing = iter(0.97**calls for calls in range(100))

    def start(setting):
        speed = {(3, 0): 20, (2, 0): 21, (5, 0): 19, (2, 0.6): 22, (7, 0): 18}[tuple(setting.values())]
        return StandIn(lambda: speed * next(slowing))

    steps = [{"length": 2}, {"length": 5}], [], [{"limit": 0.6}, {"length": 7}]
    found = sweep(Contender("peer", start, {"length": 3, "limit": 0}, steps, DECODE))
    assert (found.best, list(map(len, found.steps))) == ({"length": 2, "limit": 0.6}, [3, 3])


def test_only_plain_decoding_gets_a_short_round():
    assert DECODE.request(1, speculates=True) == ([[5, 6, 7, 8]], 9)
    assert DECODE.request(1, speculates=False) == ([[6, 7, 8]], 3)
    assert PREFILL.request(0, speculates=False) == ([[1] * 4], 1)


@pytest.mark.parametrize(("drafted", "lead", "met"), [(25, "1.60×", False), (19, "2.11×", True)])
def test_a_float_target_must_double_the_fastest_peer(tmp_path, drafted, lead, met):
    results = race(tmp_path / "results.json", [llama(drafted)])
    (found,) = verdicts(results, is_float=True)
    assert (found.measured.split()[0], found.met) == (lead, met) and "with a draft" in found.measured
    assert verdicts(results, is_float=False)[0].met


def test_a_failed_peer_spoils_the_verdict_until_it_is_measured(tmp_path):
    file, broken = tmp_path / "results.json", Contender("vLLM, plain", raising(EngineError("No start.")))
    results = race(file, [Comparison("vLLM", [broken], [DECODE]), llama(10)])
    assert [each.met for each in verdicts(results, is_float=True)] == [False, False]
    assert "**Not measured**: vLLM." in " ".join(Report("", Sizes(), [results]).section().split())
    results = race(file, [Comparison("vLLM", [steady("vLLM, plain", 5)], [DECODE]), llama(10)])
    assert [each.met for each in verdicts(results, is_float=True)] == [True]


def test_an_interrupted_race_repeats_no_sweep_and_no_comparison(tmp_path):
    file, started = tmp_path / "results.json", []

    def start(setting):
        started.append(setting["threads"])
        return StandIn(lambda: setting["threads"])

    swept = Contender("vLLM, plain", start, {"threads": 1}, [[{"threads": 2}]], DECODE)
    stopping = Contender("vLLM, other", raising(KeyboardInterrupt()))
    with pytest.raises(KeyboardInterrupt):
        race(file, [llama(), Comparison("vLLM", [stopping, swept], [DECODE])])
    done = replace(llama(), peers=[Contender("llama.cpp, plain", raising(AssertionError()))])
    planned = [done, Comparison("vLLM", [swept], [DECODE])]
    assert list(race(file, planned).comparisons) == ["decode", "vLLM"] and started == [1, 2, 2]
    assert list(race(file, planned[1:], key="another").comparisons) == ["vLLM"]


def test_the_table_pairs_within_a_comparison_and_only_the_marked_section_changes(tmp_path):
    file, page = tmp_path / "results.json", tmp_path / "benchmarks.md"
    race(file, [llama()])
    # The machine is now twice as fast, so the higher figure is the weaker peer's.
    reader = Comparison("prefill", [steady("vLLM, for prompts", 50)], [PREFILL])
    results = race(file, [Comparison("vLLM", [steady("vLLM, plain", 32)], [DECODE]), reader], tuned=80)
    page.write_text(f"before\n{START}\nstale\n{END}\nafter\n")
    Report("", Sizes(), [results]).publish(tmp_path)
    text = page.read_text()
    assert text.startswith(f"before\n{START}\n") and text.endswith(f"{END}\nafter\n") and "stale" not in text
    assert [line for line in text.splitlines() if line.startswith("|")][2:] == [
        "| ssd-tune, bf16 | 40.0 | 40.0 | 800.0 | – |",
        "| llama.cpp, bf16 | 10.0 | 25.0 | – | – |",
        "| vLLM, bf16 | 32.0 | 32.0 | 500.0 | – |",
        "| **Over the fastest peer** | 1.25× (1.25–1.25) | 1.60× (1.60–1.60) | 1.60× | – |",
    ]
    assert (tmp_path / "images" / "peers.png").read_bytes().startswith(b"\x89PNG")

    page.write_text(START)
    with pytest.raises(InputError, match="must have"):
        Report("", Sizes(), [results]).publish(tmp_path)


def test_a_search_runs_again_unless_it_finished_with_the_same_words(tmp_path, monkeypatch):
    interrupts, asked = iter([True, False, False, False]), []

    def search(words, progress):
        asked.append(words)
        (folder := Path(words[-1].removeprefix("out="))).mkdir(exist_ok=True)
        evidence = SimpleNamespace(warnings=(), verdict="")
        return SimpleNamespace(
            interrupted=next(interrupts), config_path=folder / "tuned.json", evidence=evidence
        )

    monkeypatch.setattr(searches, "search", search)
    monkeypatch.setattr(searches, "read_record", lambda folder: folder)
    with pytest.raises(EngineError):
        searches.searched(["model=a"], tmp_path)
    first, again, other = (searches.searched([f"model={model}"], tmp_path) for model in "aab")
    assert first == again != other
    assert asked == [["model=a", f"out={first}"]] * 2 + [["model=b", f"out={other}"]]
    first.rmdir()
    assert searches.searched(["model=a"], tmp_path) == first and len(asked) == 4


def test_a_ratio_of_divergences_is_paired_by_prompt():
    def side(bits, factors):
        return quality.Side(
            "side",
            bits,
            [Divergence([kl * each], [True]) for kl, each in zip((0.1, 1, 5, 9), factors, strict=True)],
        )

    ours, theirs = side(4.6, [1] * 4), side(4.5, [2] * 4)
    even, uneven = (quality.kl_ratio(ours, each) for each in (theirs, side(4.5, [1, 1, 4, 1])))
    assert (even.low, even.value, even.high) == pytest.approx((0.5, 0.5, 0.5))
    assert uneven.value == pytest.approx(0.5, abs=0.01) and uneven.high > 1
    for pair, met in (((ours, theirs), [True, False]), ((theirs, ours), [False, True])):
        assert [each.met for each in quality.judge(*pair) if each.target] == met


@pytest.mark.parametrize(("peak", "met"), [(1599, True), (1601, False)])
def test_only_the_weights_have_a_margin_in_the_memory_target(peak, met):
    assert memory.judge("int4", memory.Usage(peak, weights=1000, pool=100, load_seconds=1), 200).met == met
