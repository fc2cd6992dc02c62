"""The estimate's two errors, and the loads that feed it."""

from dataclasses import replace

import numpy as np
import pytest

from ssd_runtime import Engine
from ssd_tune.measure import Load, run_load
from ssd_tune.measure.clock import Timing, fit_noise
from ssd_tune.measure.estimate import Estimates, Interval, prompt_influence, stratify


def clock_errors(drift):
    """Returns the errors of a time and of a ratio, from two contenders that take turns for a minute."""
    random, design = np.random.default_rng(0), 5 * np.tile(np.eye(2), (30, 1))
    logs = random.normal(0, 0.02, 60) + drift * np.sin(np.arange(60) / 15)
    noise = fit_noise([Timing(second, "alike") for second in range(60)], design, logs)
    covariance = 25 * noise.effects(design, logs).covariance
    return np.sqrt([covariance[0, 0], covariance.trace() - 2 * covariance[0, 1]])


def test_a_drift_widens_a_time_and_cancels_in_a_ratio():
    (steady_time, steady_ratio), (time, ratio) = clock_errors(0), clock_errors(0.3)
    assert time > 4 * steady_time and ratio < 1.5 * steady_ratio
    assert steady_ratio == pytest.approx(0.02 * (2 / 30) ** 0.5, rel=0.3)


def test_a_speed_over_itself_is_exactly_one():
    random, rows = np.random.default_rng(0), {row: row for row in range(50)}
    tokens, seconds = random.uniform(0, 3, 50), random.uniform(-9, 0, 50)
    estimates = Estimates(rows, tokens, random.normal(size=(50, 4)), seconds, np.diag(random.random(50)), 9)
    assert {estimates.speed(row, over=row).interval for row in rows} == {Interval(1.0, 1.0, 1.0)}


def test_a_prompts_influence_is_what_leaving_it_out_would_change():
    tokens, rounds = np.full(200, 64.0), np.random.default_rng(0).integers(10, 40, 200).astype(float)
    left_out = np.log(tokens.sum() / rounds.sum()) - np.log((tokens.sum() - tokens) / (rounds.sum() - rounds))
    assert prompt_influence(tokens, rounds) == pytest.approx(left_out, rel=0.02)


def test_a_lopsided_sample_is_weighted_to_the_workloads_mix_of_files():
    sampled = [0] * 30 + [1] * 10
    influences = prompt_influence(np.full(40, 64.0), np.array([20.0, 24.0])[sampled])[None]
    (shift,), within = stratify(influences, sampled, [0, 1] * 100)
    assert shift == pytest.approx(np.log(21 / 22), rel=0.03)
    assert np.linalg.norm(within) < np.linalg.norm(influences) / 4


def test_a_file_with_too_few_traced_prompts_changes_nothing():
    influences = np.random.default_rng(0).normal(size=(1, 10))
    shifts, within = stratify(influences, [0] * 8 + [1] * 2, [0, 1] * 100)
    assert not shifts.any() and (within == influences).all()


@pytest.mark.parametrize("batch", [1, 2])
def test_a_load_stops_after_its_rounds_or_its_seconds(tiny_target, batch):
    load = Load([[1, 2, 3], [4, 5], [6]], 200, batch, ignore_eos=True)
    with Engine.from_models(tiny_target) as engine:
        whole, cut = run_load(engine, load), run_load(engine, replace(load, rounds=5))
        assert len(run_load(engine, replace(load, max_tokens=1000, seconds=0)).requests) == batch
    assert len(cut.requests) == batch and min(each.tokens for each in cut.requests) == 6
    for short, long in zip(cut.requests, whole.requests, strict=False):
        assert short.token_ids == long.token_ids[: short.tokens]
