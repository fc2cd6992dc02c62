"""`ssd-tune bench`: the tuned config beside AR, SD, SSD and any OpenAI-compatible server."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from rich.table import Table

from ssd_runtime.errors import InputError
from ssd_runtime.validation import check_number
from ssd_tune.cli.config_settings import ConfigSettings
from ssd_tune.cli.terminal import COMPACT, Terminal, table_of
from ssd_tune.settings import Group
from ssd_tune.wording import model_label
from ssd_tune.workloads import WorkloadSettings

if TYPE_CHECKING:
    from ssd_runtime.checkpoint.tokenizer import Tokenizer
    from ssd_tune.compare.bench import BenchRow
    from ssd_tune.measure.openai_client import RemoteServer


@dataclass(frozen=True, kw_only=True)
class Settings(ConfigSettings):
    workload: Annotated[WorkloadSettings | None, Group()] = None
    """The prompts and how they are decoded. By default, what was tuned for."""
    rounds: int | None = None
    """How often each contender runs at each concurrency, 6 by default."""
    requests: int | None = None
    """How many requests of the workload's traffic each then serves at each load. 0 serves none."""
    against: str | None = None
    """The URL of an OpenAI-compatible server to measure too. It is sent the workload's prompts."""
    against_model: str | None = None
    """The model to ask it for, if it serves several."""
    api_key_file: Path | None = None
    """A file with its API key. By default, the variable OPENAI_API_KEY."""

    def __post_init__(self) -> None:
        if self.rounds is not None:
            check_number("rounds", self.rounds, 2, 1000, whole=True)
        if self.requests is not None:
            check_number("requests", self.requests, 0, 100_000, whole=True)
        if self.against is None and (self.against_model or self.api_key_file):
            raise InputError("against_model and api_key_file are for a server. Add against=URL.", "against")


def run(settings: Settings, terminal: Terminal) -> int:
    from ssd_runtime.frozen import open_config

    selection = settings.selection()
    selection["allow"] += ("random_weights",)
    opened = open_config(settings.config, **selection)

    from ssd_tune.compare.bench import bench
    from ssd_tune.compare.rounds import PromptBatches, choose_workload
    from ssd_tune.report import loads
    from ssd_tune.results.evidence import Evidence

    workload = choose_workload(settings.workload, opened.config)
    evidence = Evidence.from_json(opened.config.evidence)
    length = evidence.workload.measured_tokens if evidence and settings.workload is None else 0
    batches = PromptBatches(workload, opened.spec.target, length)
    server = _connect(settings, batches.tokenizer)
    models = {"draft": selection["draft"], "allow": selection["allow"], "requests": settings.requests}
    with terminal.progress("Loading") as update:
        result = bench(opened, batches, settings.rounds, settings.options(), update, server=server, **models)
    target, served = opened.spec.target, loads.table(result.served.items())
    terminal.show(
        f"{model_label(target.name, target.quantize)}. This machine has {result.machine}.",
        f"Workload {result.workload}: up to {result.max_tokens} tokens, temperature {result.temperature:g}.",
        f"{result.rows[0].speed.samples} runs in alternation. Decode only, with 95% intervals.",
        _table([_speeds(row) for row in result.rows]),
        _table([_counts(row) for row in result.rows]),
    )
    if served:
        terminal.show(table_of(served, loads.LEFT, box=None), loads.EXPLANATION)
    terminal.show(
        *(
            f"Limits {loads.status_of(each.latencies)} at {each.arrivals}: {loads.against_limits(each)}."
            for each in result.served.get("tuned", ())
            if each.latencies
        ),
        *result.notes,
    )
    terminal.document(result)
    return 0


def _connect(settings: Settings, tokenizer: Tokenizer | None) -> RemoteServer | None:
    from ssd_tune.compare.outside import key_for
    from ssd_tune.measure.openai_client import RemoteServer

    if settings.against is None:
        return None
    start = len(tokenizer.encode("")) if tokenizer else 0
    count = (lambda text: len(tokenizer.encode(text)) - start) if tokenizer else None
    key = key_for(settings.against, settings.api_key_file)
    try:
        return RemoteServer(settings.against, model=settings.against_model, api_key=key, count_tokens=count)
    except InputError as error:
        if error.field != "model":
            raise
        raise InputError(f"{error} Add against_model=NAME.", "against_model") from None


def _table(cells: list[dict[str, str | None]]) -> Table:
    return table_of(cells, left=cells[0], **COMPACT)


def _figure(value: float | None, form: str) -> str | None:
    return format(value, form) if value else None


def _name(row: BenchRow) -> str:
    return f"{row.name} = {row.shared_with}" if row.shared_with else row.name


def _speeds(row: BenchRow) -> dict[str, str | None]:
    speed = row.speed
    return {
        "": _name(row),
        "Setting": row.setting,
        "Devices": row.placement or None,
        "Batch": str(speed.concurrency),
        "tok/s": speed.tokens_per_second.text() if speed.tokens_per_second.value else None,
        "Over AR": row.speedup.text(2, "×") if row.speedup else None,
        "Per device": _figure(row.tokens_per_second_per_device, ".1f"),
        "J/token": _figure(speed.joules_per_token, ".2f"),
    }


def _counts(row: BenchRow) -> dict[str, str | None]:
    speed = row.speed
    counts = {"Prompts": speed.prompts, "Requests": speed.requests, "Tokens": speed.tokens}
    seconds = speed.seconds_per_round.value if speed.seconds_per_round else 0.0
    return {
        "": _name(row),
        "Batch": str(speed.concurrency),
        **{title: _figure(value, ",") for title, value in (counts | {"Rounds": speed.rounds}).items()},
        "Tokens/round": _figure(speed.tokens_per_second.value * seconds / speed.concurrency, ".2f"),
        "Rows/round": _figure(speed.rows_per_round, ".1f"),
        "ms/round": _figure(1000 * seconds, ".2f"),
        "TTFT ms": _figure(1000 * speed.ttft.p50 if speed.ttft else None, ".0f"),
        "TPOT ms": _figure(1000 * speed.tpot.p50 if speed.tpot else None, ".1f"),
        "Hits": _figure(speed.hit_rate, ".0%"),
        "Copied": _figure(speed.copied, ".0%"),
    }
