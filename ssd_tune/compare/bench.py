"""Measures a tuned config beside AR, SD, SSD and an outside server, in alternation."""

import random
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import product

from ssd_kernels.formats import Rounding
from ssd_runtime.errors import InputError, OutOfMemory
from ssd_runtime.frozen import Opened
from ssd_runtime.hardware.probe import probe_machine
from ssd_runtime.policy import MODES
from ssd_runtime.spec import EngineSpec, Options
from ssd_runtime.speculation.imposed import imposed_rates
from ssd_tune.compare.baselines import baseline_spec, stored_spec
from ssd_tune.compare.claims import recorded_limits
from ssd_tune.compare.outside import OutsideRunner
from ssd_tune.compare.rounds import DEFAULT_ROUNDS, PromptBatch, PromptBatches
from ssd_tune.compare.runner import BenchRunner, disturbances, place, sized_for
from ssd_tune.compare.traffic import ServedTraffic, percentile_of
from ssd_tune.measure import Interval, Load, Sample, Speed, alternate
from ssd_tune.measure.estimate import Estimates, estimate_samples
from ssd_tune.measure.openai_client import RemoteServer
from ssd_tune.measure.statistics import summarize_with
from ssd_tune.results.evidence import Evidence
from ssd_tune.results.service import UnderLoad

TUNED, CHAIN, OUTSIDE = "tuned", "chain", "against"
Progress = Callable[[str, float], None]
Runner = Callable[[PromptBatch], Sample]
Server = Callable[[Load], Sample | None]
_SERVED_RUNS = 6


@dataclass(frozen=True)
class BenchRow:
    name: str
    setting: str
    """The strategy at this concurrency, or a server's model and URL."""
    placement: str | None
    speed: Speed
    speedup: Interval | None
    """Over AR."""
    tokens_per_second_per_device: float | None
    """Per GPU, or per core where no GPU is used."""
    shared_with: str | None = None
    """The row with the same config, whose figures these are."""


@dataclass(frozen=True)
class BenchResult:
    digest: str
    machine: str
    workload: str
    workload_digest: str
    max_tokens: int
    temperature: float
    rows: tuple[BenchRow, ...]
    notes: tuple[str, ...]
    acceptance: float | None = None
    """The rate that the file imposes on its random weights."""
    quantize: Rounding | None = None
    """What the target is rounded to, in every row but a server's."""
    served: Mapping[str, tuple[UnderLoad, ...]] = field(default_factory=dict)
    """By row, the workload's traffic at each load."""


def bench(
    opened: Opened,
    batches: PromptBatches,
    rounds: int | None,
    options: Options,
    progress: Progress,
    *,
    server: RemoteServer | None = None,
    draft: str | None = None,
    allow: Collection[str] = (),
    requests: int | None = None,
) -> BenchResult:
    machine, workload, notes = probe_machine(), batches.workload, []
    if (acceptance := opened.spec.target.acceptance) is not None:
        notes.append(imposed_rates(acceptance))
    if (quantize := opened.spec.target.quantize) and server:
        notes.append(
            f"Our target is rounded to {quantize}. Check that the server's weights have as few bits."
        )
    planned = [batches.take(each, rounds or DEFAULT_ROUNDS) for each in workload.concurrency]
    outside = OutsideRunner(server, batches.tokenizer, workload.longest.chat) if server else None
    if outside:
        planned = [list(map(outside.runnable, each)) for each in planned]
    loads = [batch.load for each in planned for batch in each]
    traffic = ServedTraffic(batches.prompts, () if requests == 0 else workload.loads)
    tuned, capacities = sized_for(opened.spec, loads, traffic.longest), {TUNED: opened.spec.capacity}
    placed = {TUNED: (tuned, place(tuned, machine, opened.config.hardware))}
    baselines: dict[str, partial[EngineSpec]] = {mode: partial(baseline_spec, opened, mode) for mode in MODES}
    stored = opened.config.baselines
    if (chain := stored.get(CHAIN)) and chain not in map(stored.get, MODES):
        baselines[CHAIN] = partial(stored_spec, opened, chain)
    for name, locate in baselines.items():
        try:
            spec = locate(draft, allow)
            capacities[name], spec = spec.capacity, sized_for(spec, loads, traffic.longest)
            placed[name] = spec, place(spec, machine)
        except (InputError, OutOfMemory) as error:
            notes.append(f"{name.upper()} was not measured. {error}")
    if max(workload.concurrency) > opened.spec.capacity.max_batch:
        notes.append(
            f"The config holds a batch of {opened.spec.capacity.max_batch}; the timing of rounds raised that."
        )
    # A baseline that is the tuned config itself shares its samples.
    distinct = {
        name: each
        for name, each in placed.items()
        if name == TUNED or (each[0], capacities[name]) != (tuned, capacities[TUNED])
    }
    with closing(BenchRunner(distinct, options)) as runner:
        runners: dict[str, Runner] = {name: partial(_run_own, runner, name) for name in distinct}
        if outside:
            runners[OUTSIDE] = outside.run
        if not runner.fit_together:
            notes.append(
                "The engines do not fit in memory together, so each took two turns of half the runs."
            )
        turns = max(map(len, planned)) if runner.fit_together else 2
        measured = _take_turns(runners, planned, turns, progress)
        servers: dict[str, Server] = {n: partial(runner.serve, n, capacity=capacities[n]) for n in distinct}
        if outside:
            servers[OUTSIDE] = outside.serve
        served = _serve(servers, traffic, requests, Evidence.from_json(opened.config.evidence), progress)
    if outside and traffic.loads and not served[OUTSIDE][0].measured:
        notes.append("The server takes no token ids, so it was not sent the workload's traffic.")
    notes += disturbances([sample for each in measured for samples in each.values() for sample in samples])
    rows = []
    for samples in measured:
        if outside:
            notes += outside.notes(samples[OUTSIDE], samples[TUNED])
            notes += [] if traffic.loads else outside.cache_notes(samples[OUTSIDE])
        found = estimate_samples(samples)
        for name in dict.fromkeys([*placed, *samples]):
            own = placed[name][0] if name in placed else None
            row = _row(name, found, samples, own, server, has_ar="ar" in placed)
            rows.append(_as_served(row, served[row.shared_with or name]) if traffic.loads else row)
    notes += [
        f"{row.name} is the {row.shared_with} config itself, so its figures are shared with that row."
        for row in rows
        if row.shared_with
    ]
    notes += [
        f"{row.name} gave no decode speed: its answers came in one piece, or were one token long."
        for row in rows
        if not row.speed.tokens_per_second.value
    ]
    settings = workload.name, workload.digest, batches.max_tokens, batches.prompts.temperature
    return BenchResult(
        opened.digest,
        str(machine),
        *settings,
        tuple(rows),
        tuple(dict.fromkeys(notes)),
        acceptance,
        quantize,
        {name: each for name, each in served.items() if each},
    )


def _serve(
    servers: Mapping[str, Server],
    traffic: ServedTraffic,
    requests: int | None,
    evidence: Evidence | None,
    progress: Progress,
) -> dict[str, tuple[UnderLoad, ...]]:
    """Has each contender serve the same requests at each load."""
    limits = recorded_limits(evidence)
    # An outside server's prefix cache cannot be emptied, so each run takes a lap that it has not seen.
    lap = random.randrange(10_000, 90_000) if OUTSIDE in servers else None
    loads = {
        each: traffic.load(
            each, requests or traffic.count(each, _SERVED_RUNS), lap=lap + 1000 * n if lap else 0
        )
        for n, each in enumerate(traffic.loads)
    }
    found: dict[str, tuple[UnderLoad, ...]] = dict.fromkeys(servers, ())
    for done, (name, arrivals) in enumerate(product(servers, loads)):
        progress(f"Serving at {arrivals}: {name}", done / len(servers) / len(loads))
        samples = [sample] if (sample := servers[name](loads[arrivals])) else []
        found[name] += (UnderLoad.of(arrivals, samples, limits, percentile_of(evidence, limits)),)
    return found


def _as_served(row: BenchRow, loads: Sequence[UnderLoad]) -> BenchRow:
    """Returns the row with the latencies of the traffic at its concurrency, or with none."""
    real = next((each.measured for each in loads if each.arrivals.concurrency == row.speed.concurrency), None)
    ttft, tpot, requests = (real.ttft, real.tpot, real.requests) if real else (None, None, 0)
    return replace(row, speed=replace(row.speed, ttft=ttft, tpot=tpot, requests=requests))


def _run_own(runner: BenchRunner, name: str, batch: PromptBatch) -> Sample:
    return runner.run(name, batch.load)


def _take_turns(
    runners: Mapping[str, Runner], planned: Sequence[Sequence[PromptBatch]], turns: int, progress: Progress
) -> list[dict[str, list[Sample]]]:
    """Returns every contender's samples, for each concurrency. All run the same rounds in the same order."""
    measured: list[dict[str, list[Sample]]] = [{name: [] for name in runners} for _ in planned]

    def take_turn(name: str, turn: int) -> None:
        done = sum(len(samples) for each in measured for samples in each.values())
        progress(f"Turn {turn + 1} of {turns}: {name}", done / (len(runners) * sum(map(len, planned))))
        for samples, rounds in zip(measured, planned, strict=True):
            samples[name] += map(runners[name], rounds[turn::turns])

    alternate({name: partial(take_turn, name) for name in runners}, turns)
    return measured


def _row(
    name: str,
    found: Estimates[str],
    samples: Mapping[str, list[Sample]],
    spec: EngineSpec | None,
    server: RemoteServer | None,
    has_ar: bool,
) -> BenchRow:
    own, plain = (each if each in samples else TUNED for each in (name, "ar"))
    speed = summarize_with(found, own, samples[own])
    value = speed.tokens_per_second.value
    compares = has_ar and own != plain and {own, plain} <= found.rows.keys()
    ratio = found.speed(own, plain).interval if compares else None
    if spec is None:
        return BenchRow(name, f"{server.model} at {server.url}" if server else "", None, speed, ratio, None)
    setting = spec.policy.at(speed.concurrency).label
    per_device, shared = value / spec.placement.devices, None if own == name else own
    return BenchRow(name, setting, str(spec.placement), speed, ratio, per_device, shared)
