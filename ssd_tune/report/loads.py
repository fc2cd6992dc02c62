"""Configs under load, in the words that the page, `search` and `bench` share."""

from collections.abc import Iterable, Sequence
from typing import Literal

from ssd_runtime.wording import counted
from ssd_tune.measure import Percentiles
from ssd_tune.measure.traffic import Arrivals
from ssd_tune.results.evidence import ROLE_NAMES, Contender, Evidence
from ssd_tune.results.service import Latency, Service, UnderLoad, all_met
from ssd_tune.wording import duration, number

LimitStatus = Literal["met", "missed", "not timed"]
Cells = dict[str, str | None]
LEFT = ("", "Load", "Basis", "Limits")
EXPLANATION = (
    "These count the time of prompts, with the prefix cache as warm as in service. Goodput is the requests a "
    "second that meet every limit."
)


def status_of(latencies: Sequence[Latency]) -> LimitStatus | None:
    if not latencies:
        return None
    return "not timed" if (met := all_met(latencies)) is None else "met" if met else "missed"


def against_limit(latency: Latency) -> str:
    """Returns a line such as "p95 TTFT 2.10 s, limit 3.00 s"."""
    found = "not timed" if latency.measured is None else duration(latency.measured)
    if latency.simulated is not None:
        found += "" if latency.measured is None else " measured"
        found = f"{duration(latency.simulated)} simulated and {found}"
    return f"{latency.label} {found}, limit {duration(latency.limit)}"


def requests_of(timed: int, latencies: Sequence[Latency], noun: str = "request") -> str:
    """Returns the count behind some latencies, and whether a percentile lies beyond so few."""
    beyond = [each.percentile for each in latencies if timed * (100 - each.percentile) < 100]
    caveat = f", so p{beyond[0]:g} is about the slowest" if beyond else ""
    return counted(timed, noun) + caveat if timed else ""


def behind(load: UnderLoad) -> str:
    """Says how many requests stand behind a load's percentiles."""
    real = (
        requests_of(load.measured.requests, load.latencies, "real request")
        if load.measured
        else "no real request"
    )
    return f"{counted(load.simulated.requests, 'simulated request')} and {real}" if load.simulated else real


def against_limits(load: UnderLoad) -> str:
    """Returns each latency against its limit, and the requests behind them."""
    return "; ".join([*map(against_limit, load.latencies), behind(load)])


def summary(load: UnderLoad) -> str:
    if (service := load.service) is None:
        return "not served"
    text = f"{number(service.tokens_per_second)} tok/s with prompts counted"
    if service.goodput is not None:
        text += f", goodput {number(service.goodput)} of {number(service.requests_per_second)} requests/s"
    for name, found in (("TTFT", service.ttft), ("TPOT", service.tpot)):
        text += f", median {name} {duration(found.p50)}" if found else ""
    simulated = "simulated" if load.measured else "simulated, with no real request"
    return f"{text} ({simulated if load.simulated else 'measured'})"


def cells(name: str, load: UnderLoad) -> list[Cells]:
    """Returns a table's row for the simulator's figures, and one for the engine's."""
    found = [
        (basis, each) for basis, each in (("simulated", load.simulated), ("measured", load.measured)) if each
    ]
    return [
        {
            "": "" if index else name,
            "Load": "" if index else str(load.arrivals),
            "Basis": basis,
            **_figures(service),
            "Limits": None if index else status_of(load.latencies),
        }
        for index, (basis, service) in enumerate(found)
    ]


def _figures(service: Service) -> Cells:
    def latencies(name: str, found: Percentiles | None, tail: float | None) -> Cells:
        shown = {f"p50 {name}": found.p50 if found else None, f"p{service.percentile:g} {name}": tail}
        return {title: None if each is None else duration(each) for title, each in shown.items()}

    return {
        "Requests": f"{service.requests:,}",
        "tok/s": number(service.tokens_per_second),
        "Goodput": None if service.goodput is None else number(service.goodput),
        **latencies("TTFT", service.ttft, service.tail_ttft),
        **latencies("TPOT", service.tpot, service.tail_tpot),
    }


def distinct(evidence: Evidence) -> list[tuple[str, Contender]]:
    """Returns the contenders that were served or simulated, each config once, under all its names."""
    names: dict[object, list[Contender]] = {}
    for each in evidence.contenders:
        if any(load.service for load in each.loads):
            names.setdefault((each.placement, each.policy, each.loads), []).append(each)
    return [
        (" = ".join(ROLE_NAMES[each.role] for each in reversed(same)), same[-1]) for same in names.values()
    ]


def table(named: Iterable[tuple[str, Sequence[UnderLoad]]]) -> list[Cells]:
    """Returns the rows of all, those of one load together."""
    by_load: dict[Arrivals, list[Cells]] = {}
    for name, loads in named:
        for load in loads:
            by_load.setdefault(load.arrivals, []).extend(cells(name, load))
    return [row for rows in by_load.values() for row in rows]


def titles(rows: Sequence[Cells]) -> list[str]:
    """Returns the columns that hold something."""
    return [title for title in rows[0] if any(row[title] for row in rows)]


def scheduling(contender: Contender) -> str:
    text = f"{contender.label}, max_batch={contender.max_batch}, prefill_chunk={contender.prefill_chunk}"
    if contender.capacity is None:
        return text
    return f"{text}: a simulated capacity of {number(contender.capacity)} requests/s"
