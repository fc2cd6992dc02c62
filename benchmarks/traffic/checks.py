"""Each check searches a log, and then has the client measure what the search claims."""

from collections.abc import Iterator
from typing import Any

from benchmarks.findings import Finding
from benchmarks.traffic.setup import Row, Setup
from ssd_runtime.checkpoint.tokenizer import Tokenizer
from ssd_runtime.errors import EngineError
from ssd_tune.report.loads import against_limits, behind, scheduling
from ssd_tune.results.evidence import ROLE_NAMES, Contender
from ssd_tune.results.search_record import SearchRecord
from ssd_tune.wording import duration
from ssd_tune.workloads import load_workload

_AGREEMENT, _KEEPS_UP = 0.2, 0.97
_LONG_PROMPT, _STREAMS, _STREAM_TOKENS, _STALLS = 1500, 3, 320, 3


def _winner(record: SearchRecord) -> Contender:
    if (winner := record.evidence.contender("winner")) is None:
        raise EngineError(record.evidence.verdict)
    return winner


def _searched(record: SearchRecord) -> Finding:
    confirmed = "confirmed" if record.evidence.confirmed else "unconfirmed"
    text = f"{scheduling(_winner(record))}; {confirmed}, in {duration(record.evidence.seconds)}"
    return Finding(f"The search for {record.evidence.objective}", text)


def _for_throughput(setup: Setup) -> SearchRecord:
    return setup.search({"objective": "throughput", "workload.concurrency": setup.arguments.concurrency})


def agreement(setup: Setup) -> Iterator[Finding]:
    """The search's medians and tok/s against the client's, at its lowest and highest concurrency."""
    yield _searched(record := _for_throughput(setup))
    light, *_, heavy = _winner(record).loads
    laps = (1, setup.arguments.laps)  # a batch's first and last requests must be few beside the others
    loads = zip((light, heavy), laps, strict=True)
    runs = [(setup.laps(n), ["--max-concurrency", str(load.arrivals.concurrency)]) for load, n in loads]
    for load, served in zip((light, heavy), setup.serve(record, runs), strict=True):
        ours = load.simulated
        assert ours and ours.ttft and ours.tpot
        yield Finding(
            f"Requests at {load.arrivals}", f"{behind(load)} in the search; {served['completed']} served"
        )
        for name, claimed, found in (
            ("Median TTFT, ms", 1000 * ours.ttft.p50, served["median_ttft_ms"]),
            ("Median TPOT, ms", 1000 * ours.tpot.p50, served["median_tpot_ms"]),
            ("Total tok/s", ours.tokens_per_second, served["output_throughput"]),
        ):
            text = f"{claimed:.1f} by the search, {found:.1f} served: {claimed / found - 1:+.0%}"
            yield Finding(
                f"{name}, at {load.arrivals}", text, "within 20%", abs(claimed / found - 1) <= _AGREEMENT
            )


def policy(setup: Setup) -> Iterator[Finding]:
    """The tuned policy against each single mode, by the search's own two estimates."""
    yield _searched(record := _for_throughput(setup))
    modes = [each for each in record.evidence.contenders if each.role in ("ar", "sd", "ssd")]
    for index, own in enumerate(_winner(record).results):
        for what, figure in (
            ("decode speed", lambda result: result.speed.tokens_per_second.value),
            ("simulated throughput", lambda result: result.objective or 0.0),
        ):
            best = max(modes, key=lambda each: figure(each.results[index]))
            ours, theirs = figure(own), figure(best.results[index])
            text = f"{ours:.1f} tok/s against {theirs:.1f} for {ROLE_NAMES[best.role]}: {ours / theirs:.2f}×"
            title = f"At concurrency {own.speed.concurrency}, by {what}"
            yield Finding(title, text, "at least 0.97×", ours >= _KEEPS_UP * theirs)


def _limits(setup: Setup) -> dict[str, object]:
    return {"objective.tpot_ms": setup.arguments.tpot_ms, "objective.percentile": setup.arguments.percentile}


def capacity(setup: Setup) -> Iterator[Finding]:
    """The limits at 0.9 and at 1.3 times the capacity that the search reports."""
    arguments = setup.arguments
    record = setup.search({"objective": "capacity", "objective.ttft_ms": arguments.ttft_ms, **_limits(setup)})
    yield _searched(record)
    if not (rate := _winner(record).capacity):
        raise EngineError(record.evidence.verdict)
    for load in _winner(record).loads:
        yield Finding(f"Its check at {load.arrivals}", against_limits(load))
    shares = 0.9, 1.3
    runs = [(setup.laps(arguments.laps), ["--request-rate", str(share * rate)]) for share in shares]
    for share, served in zip(shares, setup.serve(record, runs), strict=True):
        ttft, tpot = (served[f"p{arguments.percentile:g}_{name}_ms"] for name in ("ttft", "tpot"))
        holds = ttft <= arguments.ttft_ms and tpot <= arguments.tpot_ms
        text = f"p{arguments.percentile:g} TTFT {ttft:,.0f} ms and TPOT {tpot:.0f} ms"
        text += f", of {served['completed']} requests"
        target = "the limits hold" if share < 1 else "they do not"
        yield Finding(f"At {share:.0%}: {share * rate:.3g} requests/s", text, target, holds == (share < 1))


def stall(setup: Setup) -> Iterator[Finding]:
    """Other streams' time per token while a prompt of 1,500 tokens is read."""
    long, limit = _long_request(setup), setup.arguments.tpot_ms
    record = setup.search(
        {"objective": "goodput", "workload.concurrency": _STREAMS + 1, **_limits(setup)}, [long]
    )
    yield _searched(record)
    plain = [row for row in setup.rows if "tools" not in row and "response_format" not in row]
    for settings, repeats in (((), _STALLS), (("prefill_chunk=128",), 1)):
        runs = []
        for first in range(0, repeats * _STREAMS, _STREAMS):
            lengths = {"max_tokens": _STREAM_TOKENS, "min_tokens": _STREAM_TOKENS}
            streams = [plain[(first + n) % len(plain)] | lengths for n in range(_STREAMS)]
            runs.append((setup.new_lap([*streams, long]), ["--request-rate", "20", "--burstiness", "inf"]))
        results = setup.serve(record, runs, *settings)
        paces = [each for served in results for each in _beside_the_last(served)]
        pace, waits = 1000 * max(paces), [served["ttfts"][-1] for served in results]
        text = f"at most {pace:.0f} ms a token in {len(paces)} streams; its {results[0]['input_lens'][-1]:,} "
        text += f"tokens took at most {duration(max(waits))}"
        if settings:
            yield Finding(f"With {settings[0]}", text)
        else:
            yield Finding("As tuned", text, f"at most {limit:g} ms", pace <= limit)


def _long_request(setup: Setup) -> Row:
    tokenizer = Tokenizer.load(setup.target)
    text = "\n".join(each.text for each in load_workload("chat").prompts)
    text = tokenizer.decode(tokenizer.encode(text)[:_LONG_PROMPT])
    request = f"Say in a sentence what these have in common.\n{text}"
    return {"messages": [{"role": "user", "content": request}], "max_tokens": 8, "temperature": 0}


def _beside_the_last(served: dict[str, Any]) -> Iterator[float]:
    """Yields each other stream's time per token, from its first token until the last request has its own.

    The client times chunks and not tokens, so a stream's tokens are shared evenly among its chunks.
    """
    read = served["start_times"][-1] + served["ttfts"][-1]
    for start, first, gaps, tokens in zip(
        *(served[k][:-1] for k in ("start_times", "ttfts", "itls", "output_lens")), strict=True
    ):
        within = [gap for n, gap in enumerate(gaps, 1) if start + first + sum(gaps[:n]) <= read + gap / 2]
        if not within or start + first + sum(gaps) < read:
            raise EngineError("A stream did not run for the whole time that the long prompt was read.")
        yield sum(within) / ((tokens - 1) * len(within) / len(gaps))
