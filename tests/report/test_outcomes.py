"""What the page and the terminal both say of each concurrency."""

import html
import io
from dataclasses import replace
from pathlib import Path

import pytest

from ssd_runtime.policy import Policy, Strategy
from ssd_tune.cli.search_results import next_steps, results
from ssd_tune.cli.terminal import Terminal
from ssd_tune.measure import Interval
from ssd_tune.report.contender_plots import engine_speed, latency, latency_against_throughput
from ssd_tune.report.outcomes import outcomes
from ssd_tune.report.search import search_page
from ssd_tune.results.evidence import WallClock
from ssd_tune.results.search_record import read_record
from support.search_records import search_record, untimed, with_evidence, with_results

RELEASED = Path(__file__).parents[1] / "fixtures" / "released-1"


def small(**given):
    record = search_record(**{"concurrency": (1,), "trials": 0, **given})
    return replace(record, trace=None, surface=(), tile_gains=(), timeline=None, importances={})


def printed(record):
    screen = io.StringIO()
    Terminal(screen, screen).show(*results(record), *next_steps(record, Path("report.html")))
    return screen.getvalue()


def both(record):
    return printed(record), html.unescape(search_page(record))


def first(record):
    return outcomes(record.evidence)[0]


def at_speed(value, **changes):
    def change(result):
        speed = replace(result.speed, tokens_per_second=Interval(value, 0.97 * value, 1.03 * value))
        return replace(result, speed=speed, **{"objective": value, **changes})

    return change


def test_figures_come_with_their_counts_the_objective_and_the_percentile_asked_for():
    record = small(limits=(2.0, 0.03))
    record = with_evidence(record, workload=replace(record.evidence.workload, measured_tokens=24))
    for text in both(record):
        assert "p90 TTFT 90.0 ms, limit 2.00 s" in text and "4 requests, so p90 is about the slowest" in text
        assert "6,144" in text and "320" in text and "replayed" in text and "200" in text
        assert "the longest 1,440. Answers were cut to 24 of 128 tokens" in text
        assert "Wall clock: agrees, at 0.99× the estimate (0.95–1.03) over 4 requests and 512 tokens" in text
        assert "limits met" in text.lower() and "p99" not in text


def test_with_no_request_no_limit_is_met():
    record = with_results(small(limits=(2.0, 0.03)), "winner", untimed, meets_limits=None)
    assert first(record).winner.limits == "not timed"
    assert "Config: run/tuned.json (limits not timed)" in printed(record)
    for text in both(record):
        assert "p90 TTFT not timed, limit 2.00 s" in text and "was not timed against every limit" in text


def test_where_nothing_met_the_limits_an_untimed_row_is_not_ruled_out():
    record = replace(small(limits=(0.001, 0.03)), limits_met=False)
    assert "not ruled out" not in printed(record)
    for text in both(with_results(record, "ar", untimed, meets_limits=None)):
        assert "Not timed against the limits, so not ruled out: AR." in text


@pytest.mark.parametrize(
    ("samples", "claim", "shown"),
    [(0, True, "not timed"), (0, False, "not timed"), (2, True, "met"), (2, False, "missed")],
)
def test_a_first_release_claim_about_limits_needs_samples(samples, claim, shown):
    def change(result):
        return replace(result, speed=replace(result.speed, samples=samples))

    assert (
        first(with_results(read_record(RELEASED), "winner", change, meets_limits=claim)).winner.limits
        == shown
    )


def test_figures_that_the_first_release_copied_are_marked():
    record = read_record(RELEASED)
    marks = {row.contender.role: (row.shared_with, row.ttft_shared_with) for row in first(record).rows}
    assert (marks["sd"], marks["winner"], marks["hand_set_ssd"]) == (
        (None, None),
        ("sd", None),
        (None, "ssd"),
    )
    assert "by the clock, shared with Best SD" in printed(record)


def test_a_shared_latency_is_marked_in_its_chart():
    assert latency(outcomes(read_record(RELEASED).evidence), "TTFT").count(">shared<") == 4
    assert ">shared<" not in latency(outcomes(small().evidence), "TTFT")


def test_what_is_not_read_from_the_clock_is_marked_and_explained():
    assert engine_speed(first(small()).rows).count("· replayed") == 3
    for text in both(small(limits=(2.0, 0.03))):
        assert "Replayed: the row's own time per round" in text and "Goodput adds a prefill time" in text
    assert not any("Replayed:" in text or "prefill time" in text for text in both(read_record(RELEASED)))


def test_latency_bars_keep_the_rows_order_where_one_is_missing():
    record = with_results(
        small(concurrency=(1, 4)), "ar", lambda each: untimed(each) if each.speed.concurrency == 1 else each
    )
    chart = latency(outcomes(record.evidence), "TTFT")
    assert chart.index(">AR<") < chart.index(">Best SD<") < chart.index(">Winner<")


def test_a_row_with_no_point_is_in_no_legend():
    chart = latency_against_throughput(with_results(small(), "sd", untimed).evidence)
    assert ">Hand-set SSD<" in chart and ">Best SD<" not in chart


def test_assumed_acceptance_claims_no_measured_gain_and_keeps_its_rounds():
    def assumed(result):
        return replace(result, speed=replace(result.speed, basis="predicted", prompts=0, tokens=0))

    outcome = first(with_results(small(), "winner", assumed))
    assert (outcome.certainty, outcome.winner.counts) == ("predicted, not measured", "320 rounds")


def test_a_winner_whose_output_was_not_compared_says_so():
    unchecked = with_results(small(), "winner", lambda each: each, outputs="not_compared")
    assert all("output was not compared with AR's" in text for text in both(unchecked))
    assert "was not compared" not in printed(small())


@pytest.mark.parametrize("speedup", [Interval(1, 1, 1), Interval(0.998, 0.997, 0.999)])
def test_a_winner_that_is_ar_here_says_so_and_claims_no_gain(speedup):
    plain = replace(small().evidence.contenders[0].results[0], shared_with="ar", speedup=speedup)
    record = with_results(small(), "winner", lambda _: plain, policy=Policy.always(Strategy("ar")))
    for text in both(record):
        assert "no gain over AR" in text and "shared with AR" in text and "1.00×" not in text


@pytest.mark.parametrize(
    ("gain", "confirmed", "words"),
    [
        (Interval(1.5, 1.1, 2), True, "clearly faster than AR"),
        (Interval(1.5, 1.1, 2), False, "faster than AR, unconfirmed"),
        (Interval(1.5, 0.9, 2.4), True, "not clearly faster than AR"),
        (Interval(0.8, 0.7, 0.9), True, "clearly slower than AR"),
        (Interval(1.5), True, "too few samples to tell"),
        (None, True, "AR was not measured"),
    ],
)
def test_how_sure(gain, confirmed, words):
    record = with_results(small(), "winner", lambda result: replace(result, speedup=gain))
    assert first(with_evidence(record, confirmed=confirmed)).certainty == words


@pytest.mark.parametrize(
    ("gains", "words"),
    [
        ((Interval(1.1, 1.05, 1.15),), "1.10× (1.05–1.15)"),
        ((Interval(1.02, 0.99, 1.05),), "none, at 1.02× (0.99–1.05)"),
        ((Interval(1.0, 1.0, 1.0),), "none"),
        ((), "none, as it runs on the default tiles"),
        (None, "1.10×, with no interval"),
    ],
)
def test_the_gain_from_tiles(gains, words):
    assert first(with_evidence(small(), tile_gains=gains)).tile_gain == words


@pytest.mark.parametrize("followed", [True, False])
def test_a_clock_that_disagrees_is_named(followed):
    check = WallClock(3, 300, 200, Interval(0.8, 0.75, 0.85), False, followed)
    record = with_results(small(), "winner", lambda result: replace(result, wall_clock=check))
    assert "disagrees, at 0.80× the estimate (0.75–0.85)" in first(record).wall_clock
    assert ("follows the clock" in first(record).wall_clock) == followed


@pytest.mark.parametrize("ratio", [Interval(1.2, 0.67, 2.14), Interval(0.86, 0.75, 0.99), Interval(1.0)])
def test_a_clock_with_a_wide_interval_is_not_said_to_agree(ratio):
    check = WallClock(1, 30, 20, ratio, True)
    record = with_results(small(), "winner", lambda result: replace(result, wall_clock=check))
    assert first(record).wall_clock.startswith("cannot tell")


def test_a_baseline_above_the_winner_gets_its_reason():
    def reason(record, role):
        return first(record).reason(next(row for row in first(record).rows if row.contender.role == role))

    assert reason(small(), "sd") is None
    tied = with_results(small(), "hand_set_ssd", at_speed(252))
    assert reason(tied, "hand_set_ssd") == "a tie goes to the simpler config"
    assert all("but a tie goes to the simpler config" in text for text in both(tied))
    assert reason(with_results(small(), "sd", at_speed(252)), "sd") == "the two are tied within their errors"
    limited = small(limits=(2.0, 0.03))
    assert (
        reason(with_results(limited, "sd", at_speed(300, objective=150)), "sd") == "it is behind in goodput"
    )
    late = (replace(first(limited).winner.result.latencies[0], measured=9.0),)
    over = with_results(limited, "sd", at_speed(300, latencies=late), meets_limits=False)
    assert reason(over, "sd") == "it misses the limit on p90 TTFT at concurrency 1"
    late += (replace(first(limited).winner.result.latencies[1], measured=9.0),)
    over = with_results(limited, "sd", at_speed(300, latencies=late), meets_limits=False)
    over = with_results(over, "winner", lambda each: each, meets_limits=False)
    assert reason(over, "sd") == "it is further over the limit on p90 TPOT at concurrency 1"
    unknown = with_results(limited, "sd", lambda each: untimed(at_speed(300)(each)), meets_limits=None)
    assert reason(unknown, "sd") == "it was not timed against the limits"
    faster_once = with_results(
        small(concurrency=(1, 4)),
        "sd",
        lambda each: at_speed(280)(each) if each.speed.concurrency == 1 else each,
    )
    assert "one engine serves every concurrency" in reason(faster_once, "sd")


@pytest.mark.parametrize(("low", "ending"), [(1.02, "1.08)."), (0.99, "1.08), which is no clear gain.")])
def test_a_winner_whose_proposals_vary_gives_its_rows_its_copies_and_its_gain_over_the_chain(low, ending):
    def varied(result):
        speed = replace(result.speed, rows_per_round=9.5, copied=0.42)
        return replace(result, speed=speed, over_chain=Interval(1.05, low, 1.08))

    policy = Policy.always(Strategy("ssd", 6, proposer="both", tree_nodes=15))
    record = with_results(small(), "winner", varied, policy=policy)
    record = with_evidence(
        record,
        contenders=(
            replace(record.evidence.contender("sd"), role="chain"),
            record.evidence.contender("winner"),
        ),
    )
    for text in both(
        replace(record, suggested_draft="ours/small", vllm_flags="vllm", vllm_difference="Not alike.")
    ):
        assert "SSD K=6 both tree=15" in text and "Best fixed chain" in text
        assert "A round: 3.40 tokens from 9.50 rows, with 42% of the tokens copied." in text
        assert f"Over the best fixed chain: 1.05× ({low}–{ending}" in text
        assert "add model.draft=ours/small" in text and "Not alike." in text
    assert not any("fixed chain:" in text or "A round:" in text for text in both(small()))
