"""A made-up record of a search, with every part filled in, for testing the report."""

import random
from dataclasses import replace

from ssd_runtime.hardware.machine import GIB, Cpu, Gpu, Machine, Memory
from ssd_runtime.placement import Binding, Device, Placement
from ssd_runtime.policy import Policy, Strategy
from ssd_tune.measure import Interval, Percentiles, Speed
from ssd_tune.results import search_record as parts
from ssd_tune.results.evidence import Contender, Evidence, Latency, Result, WallClock, WorkloadSummary

FOUR = Placement("gpu", 4)
SHARED = Placement("gpu", 4, draft="shared")
FIVE = Placement("gpu", 4, draft="gpu")


def eight_gpus(name="Stand-in GPU"):
    gpus = tuple(Gpu(n, f"GPU-{n}", name, 80 * GIB, 79 * GIB, n) for n in range(8))
    cpu = Cpu("Stand-in Xeon", "x86_64", ("avx2",), tuple(range(64)), 64)
    return Machine(cpu, Memory(512 * GIB, 500 * GIB), gpus, (("nvswitch",) * 8,) * 8)


def contender(role, placement, strategy, label, speed, concurrency, limits=None):
    """`limits` are on TTFT and TPOT, in seconds. With them the objective counts prefill."""

    def result(streams):
        total, plain = (each * streams ** (1 - each / 700) for each in (speed, 55))
        times = Percentiles(*(streams / total * share for share in (1, 1, 1.1, 1.3)))
        waits = Percentiles(*(streams * (1 + speed / 500) * each for each in (0.05, 0.05, 0.06, 0.08)))
        per_round = 1.0 if role == "ar" else 3.4
        seconds = streams * per_round / total
        measured = Speed(
            streams,
            40,
            Interval(total, total * 0.97, total * 1.03),
            total / streams,
            ttft=waits,
            tpot=times,
            tokens_per_round=per_round,
            hit_rate=0.88 if strategy.mode == "ssd" else None,
            seconds_per_round=Interval(seconds, seconds * 0.98, seconds * 1.02),
            prompts=48,
            tokens=6144,
            rounds=320,
            requests=4 * streams,
            basis="clock" if role == "ar" else "replay",
        )
        gain = total / plain
        asked = zip(("TTFT", "TPOT"), limits or (), (waits.p90, times.p90), strict=False)
        check = WallClock(4 * streams, 512 * streams, total, Interval(0.99, 0.95, 1.03), True)
        return Result(
            measured,
            Interval(gain, gain * 0.96, gain * 1.04),
            total / placement.gpus,
            objective=total * (0.8 if limits else 1),
            latencies=tuple(Latency(name, 90, limit, value) for name, limit, value in asked),
            wall_clock=check if role == "winner" else None,
        )

    results = tuple(map(result, concurrency))
    meets = all(each.met for one in results for each in one.latencies) if limits else None
    policy, replicas = Policy.always(strategy), 8 // placement.gpus
    return Contender(role, placement, None, policy, label, results, "equal", replicas, meets)


def with_results(record, role, change, **changes):
    """Returns the record with `change` applied to each result of one contender, and `changes` to itself."""
    contenders = tuple(
        replace(each, results=tuple(map(change, each.results)), **changes) if each.role == role else each
        for each in record.evidence.contenders
    )
    return with_evidence(record, contenders=contenders)


def with_evidence(record, **changes):
    return replace(record, evidence=replace(record.evidence, **changes))


def untimed(result):
    """Returns the result as it is when no whole request ran."""
    latencies = tuple(replace(each, measured=None) for each in result.latencies)
    speed = replace(result.speed, ttft=None, tpot=None, requests=0)
    return replace(result, speed=speed, latencies=latencies, wall_clock=None)


def trial(number, noise, cause):
    mode, length = noise.choice(["ar", "sd", "sd", "ssd", "ssd", "ssd"]), noise.randint(1, 8)
    if number > 40:  # the leaders are repeated
        length = noise.randint(4, 6)
    speed = {"ar": 55, "sd": 160, "ssd": 250}[mode] * (1 - 0.02 * (length - 5) ** 2 * (mode != "ar"))
    where = {"ar": FOUR, "sd": SHARED, "ssd": FIVE}[mode]
    given = number, 60.0 + 7 * number, where, None, Strategy(mode, length), f"{mode.upper()} K={length}", 1
    if number % 17 == 16:
        return parts.TrialRecord(*given, "out_of_memory", cause=cause(number))
    return parts.TrialRecord(*given, "complete", measured=speed * noise.gauss(1, 0.04), predicted=speed)


def rounds(name):
    spans, now = [], 0.0
    for number in range(6):
        spans += [parts.TimelineSpan("target", name, now, now + 0.018)]
        spans += [parts.TimelineSpan("draft", "branches", now, now + 0.014)]
        now += 0.018
        if number == 2:
            spans += [parts.TimelineSpan("target", "wait for draft", now, now + 0.008, miss=True)]
            spans += [parts.TimelineSpan("draft", "miss", now, now + 0.008, miss=True)]
            now += 0.008
    return tuple(spans)


def search_record(text=None, *, trials=60, concurrency=(1, 4, 16), kernels=5, limits=None):
    """`text`, if given, stands wherever a user's or a library's words can."""
    noise, best = random.Random(0), Strategy("ssd", 5, fan_out_budget=24)
    contenders = [
        ("ar", FOUR, Strategy("ar"), "AR", 55),
        ("sd", SHARED, Strategy("sd", 5), "SD K=5", 160),
        ("hand_set_ssd", FIVE, Strategy("ssd", 7, "uniform", 24), "SSD K=7 uniform 24", 221),
        ("winner_default_tiles", FIVE, best, "SSD K=5 adaptive 24", 228),
        ("winner", FIVE, best, text or "SSD K=5 adaptive 24", 250),
    ]
    evidence = Evidence(
        verdict=text
        or "Stand-in figures: SSD won on 4 GPUs + 1 GPU, at 4.55× AR, because 88% of rounds hit.",
        objective="goodput, p90 TTFT at most {:g} ms, p90 TPOT at most {:g} ms".format(
            *(1000 * each for each in limits)
        )
        if limits
        else "latency",
        workload=WorkloadSummary(text or "mixed", "5f2c9a", 128, 0.0, concurrency, 128, (210, 1440)),
        confirmed=True,
        contenders=tuple(contender(*each, concurrency, limits) for each in contenders),
        trials=trials,
        seconds=570.0,
        warnings=(text,) if text else (),
        tile_gains=(Interval(1.1, 1.07, 1.13),) * len(concurrency),
    )
    budgets = (2, 4, 8, 12, 24)
    curves = tuple(
        parts.HitCurve(name, 5, budgets, tuple(1 - scale * b**-0.7 for b in budgets), name == "uniform")
        for name, scale in (("uniform", 1.3), (text or "adaptive", 0.9))
    )
    return parts.SearchRecord(
        created="2026-01-02T03:04:05+00:00",
        command=text or "ssd-tune search model=llama3-70b out=run",
        target=text or "stand-in/Target-70B",
        drafts=(text or "stand-in/Draft-1B",),
        random_weights=False,
        machine=eight_gpus(text or "Stand-in GPU"),
        budget_seconds=600.0,
        evidence=evidence,
        config_path=text or "run/tuned.json",
        binding=Binding(tuple(Device(f"cuda:{n}") for n in range(4)), Device("cuda:4")),
        limits_met=evidence.contender("winner").meets_limits,
        trials=tuple(
            trial(n, noise, lambda n: f"{text} {n}" if text else "Out of memory.") for n in range(trials)
        ),
        importances={"mode": 0.6, text or "draft_length": 0.27, "fan_out_budget": 0.09, "fallback": 0.04},
        cost_model_error=0.03,
        trace=parts.TraceSummary(
            text or "Draft-1B", 4096, tuple(0.8**k for k in range(1, 9)), 0.8, 0.7, curves
        ),
        surface=tuple(
            parts.SurfacePoint("ssd" if b else "sd", k, b, (160 + 19 * b**0.5) * (1 - 0.02 * (k - 5) ** 2))
            for k in range(1, 9)
            for b in (0, *budgets)
        ),
        tile_gains=tuple(
            parts.TileGain(
                "target", f"{text or 'linear/bf16/8192x'}{1024 * n}", rows, noise.uniform(1, 1.3), 1
            )
            for n in range(1, kernels + 1)
            for rows in (1, 4, 8)
        ),
        timeline=parts.Timeline(text or "SSD K=5 adaptive 24", rounds(text or "verify")),
        pass_seconds={"tiles": 40.0, "trace": 20.0, "search": 420.0, "confirm": 90.0},
        vllm_flags=text,
    )
