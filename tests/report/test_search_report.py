"""What the search report shows, and `ssd-tune report`."""

import re
from dataclasses import replace

import pytest

from ssd_tune.measure import Interval
from ssd_tune.report import contender_plots, search_plots
from ssd_tune.report.outcomes import outcomes
from ssd_tune.report.rows import rows_at
from ssd_tune.report.search import search_page
from ssd_tune.results.search_record import SearchRecord, TileGain, record_json, write_record
from support.search_records import search_record, untimed, with_evidence, with_results


def labels(svg):
    return re.findall(r">([^<>]+)</text>", svg)


def bare_record(**changes):
    """As a search leaves it when it is stopped at once."""
    full = search_record(trials=0)
    evidence = replace(full.evidence, contenders=(), confirmed=False)
    given = full.created, full.command, full.target, (), False, full.machine, 600.0, evidence
    return replace(SearchRecord(*given), **changes)


def test_the_bars_give_each_contenders_speed_per_stream_and_per_node():
    bars = rows_at(search_record().evidence, 1)
    speeds = labels(contender_plots.engine_speed(bars))
    assert {"55.0", "160  (2.91×)", "221  (4.02×)", "250  (4.55×)"} <= set(speeds)
    assert "Winner: SSD K=5 adaptive 24 · replayed" in speeds
    per_node = labels(contender_plots.node_speed(bars))
    assert {"AR: 2 replicas", "110", "320", "Winner: 1 replica", "221"} <= set(per_node)


def test_a_long_label_takes_more_lines_and_leaves_the_bars_their_width():
    *others, last = rows_at(search_record().evidence, 1)
    setting = "SSD K=8 tree 16 adaptive 24 above 0.1, Qwen2.5-Coder-1.5B-Instruct (int8)"
    short = contender_plots.engine_speed([*others, last])
    long = contender_plots.engine_speed([*others, replace(last, setting=setting, shared_with="hand_set_ssd")])
    assert f"Winner: {setting} · replayed, shared with Hand-set SSD" in " ".join(labels(long))
    assert max(map(len, labels(long))) <= 64
    widths = [re.findall(r'<clipPath.*?width="([\d.]+)"', each, re.DOTALL) for each in (short, long)]
    assert widths[0] and widths[0] == widths[1]


def test_one_huge_interval_does_not_set_the_scale_of_the_bars():
    first, *others = rows_at(search_record().evidence, 1)
    speed = replace(first.result.speed, tokens_per_second=Interval(55, 1, 600_000))
    noisy = replace(first, result=replace(first.result, speed=speed))
    shown = labels(contender_plots.engine_speed([noisy, *others]))
    assert 250 <= max(int(label) for label in shown if label.isdigit()) <= 1200
    assert "55.0, up to 600,000" in shown


def test_an_interval_as_wide_as_a_short_search_gives_is_drawn_whole():
    *others, last = rows_at(search_record().evidence, 1)
    speed = replace(last.result.speed, tokens_per_second=Interval(250, 90, 700))
    wide = replace(last, result=replace(last.result, speed=speed))
    assert "up to" not in contender_plots.engine_speed([*others, wide])


def test_kernels_that_kept_their_default_tiles_are_counted_and_not_drawn():
    kept = [TileGain("target", "linear/bf16/64x64", rows, 1.0, 1.0) for rows in (1, 8)]
    tuned = [
        TileGain("draft", "linear/int8/32x32", 1, 1.0, 1.0),
        TileGain("draft", "linear/int8/32x32", 8, 4, 1),
    ]
    page = search_page(bare_record(tile_gains=(*kept, *tuned)))
    assert [text in page for text in ("kept for 1 of 2 kernels", "2.00×", "64x64")] == [True, True, False]
    page = search_page(bare_record(tile_gains=tuple(kept)))
    assert [text in page for text in ("kept for 1 of 1 kernel", "<svg", "No tiles")] == [True, False, False]


def test_a_latency_with_no_sample_says_so():
    record = with_results(search_record(concurrency=(1,), trials=0), "sd", untimed)
    assert search_page(record).count("not timed") == 2


def test_latencies_are_drawn_at_the_percentile_asked_for_with_the_limit():
    found = outcomes(search_record(limits=(3.0, 0.03)).evidence)
    assert {"p90 TTFT, ms", "limit 3.00 s", "3000"} <= set(labels(contender_plots.latency(found, "TTFT")))
    assert "limit 30.0 ms" in labels(contender_plots.latency(found, "TPOT"))
    found = outcomes(search_record().evidence)
    assert "median TTFT, ms" in labels(contender_plots.latency(found, "TTFT"))
    assert contender_plots.latency(found, "TPOT") is None


def test_charts_that_say_nothing_are_left_out():
    record = search_record(concurrency=(1,), trials=0)
    titles = "Speed per node", "Hit rate against"
    assert all(title in search_page(record) for title in titles)
    plain, drafted = (replace(each, replicas=1) for each in record.evidence.contenders[:2])
    page = search_page(with_evidence(record, contenders=(plain, drafted, replace(drafted, role="winner"))))
    assert not any(title in page for title in titles)


def test_repeats_of_a_candidate_are_averaged_so_one_lucky_trial_sets_no_record():
    first = search_record().trials[0]
    other = replace(first, tiles="default", measured=105)
    trials = [replace(first, measured=100), replace(first, measured=140), other, replace(first, measured=60)]
    assert search_plots.best_mean_so_far(trials) == [100, 120, 120, 105]
    assert list(map(len, search_plots.by_candidate(trials))) == [3, 1]


def test_a_wide_grid_is_thinned_but_keeps_its_best_point():
    point = search_record().surface[-1]
    points = [
        replace(point, fan_out_budget=budget, predicted=10 + 67 * (budget == 2)) for budget in range(99)
    ]
    shown = labels(search_plots.surface(points))
    assert ("77.0" in shown, len(shown) < 30) == (True, True)


def test_a_huge_search_stays_under_2_mb():
    record = search_record("é<" * 2000, trials=20_000, concurrency=(1, 2, 4, 8, 16, 32, 64), kernels=200)
    page = search_page(record)
    assert len(page.encode()) < 2_000_000
    assert "1,146 more causes in report.json" in page


def test_a_search_that_was_stopped_at_once_still_has_a_report():
    page = search_page(bare_record(interrupted=True))
    assert "<svg" not in page
    for text in ("The search was interrupted.", "Unconfirmed", "Nothing was measured.", "froze no config"):
        assert text in page


def test_a_config_of_random_weights_is_not_offered_for_serving():
    page = search_page(bare_record(random_weights=True, config_path="my run/tuned.json"))
    assert "ssd-tune bench &#39;config=my run/tuned.json&#39;" in page
    assert ("Random weights" in page, "ssd-tune serve" in page) == (True, False)


def test_the_command_passes_no_control_code_to_the_terminal(cli, tmp_path):
    write_record(search_record("\x1b[2J", concurrency=(1,), trials=0), tmp_path)
    assert "\x1b" not in cli("report", tmp_path).out


def test_the_command_rebuilds_the_same_page(cli, tmp_path):
    record = search_record(concurrency=(1,))
    write_record(record, tmp_path)
    result = cli("report", tmp_path)
    assert result.status == 0
    assert record.evidence.verdict in result.out
    assert (tmp_path / "report.html").read_text() == search_page(record)


def test_the_command_writes_elsewhere_and_prints_the_json_twin(cli, tmp_path):
    path = write_record(bare_record(), tmp_path)
    result = cli("report", path, f"out={tmp_path / 'copy'}", "json=true")
    assert (result.json["format"], (tmp_path / "copy/report.html").exists()) == (1, True)


def test_a_record_pasted_from_a_ticket_is_read_but_not_with_nan_in_it(cli, tmp_path):
    path, text = tmp_path / "report.json", record_json(bare_record())
    path.write_text(f"```json\n{text}\n```\n", encoding="utf-8-sig")
    assert cli("report", path, "json=true").json["budget_seconds"] == 600
    path.write_text(text.replace("600.0", "NaN"))
    result = cli("report", path)
    assert (result.status, "NaN is not a finite number" in result.err) == (2, True)


@pytest.mark.parametrize("content", [None, "{", '{"format": 99}', '{"format": 1}'])
def test_a_bad_record_is_refused_and_the_old_page_stays(cli, tmp_path, content):
    (tmp_path / "report.html").write_text("old")
    if content:
        (tmp_path / "report.json").write_text(content)
    result = cli("report", tmp_path)
    assert (result.status, "report.json" in result.err) == (2, True)
    assert (tmp_path / "report.html").read_text() == "old"
