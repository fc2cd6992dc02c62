"""The report of a bring-up: DIR/bringup.html, and its summary for the terminal."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import get_args

from ssd_runtime.hardware.machine import Gpu
from ssd_tune.bringup.checks.pcie import describe
from ssd_tune.bringup.facts import FREE_ROW_COST, LINK_NAMES, DeviceFigures, Facts, gpu_label
from ssd_tune.bringup.record import BringupRecord, CheckStatus, ModelPrediction
from ssd_tune.report import device_plots
from ssd_tune.report.page import render
from ssd_tune.report.topology import Badge, gpu_boxes, machine_in_brief
from ssd_tune.wording import bandwidth, flops_text, known, number, printable, subjects

FILE_NAME = "bringup.html"


@dataclass(frozen=True)
class FindingGroup:
    """The findings of one check that differ only in their subject and value."""

    title: str
    status: CheckStatus
    threshold: str
    remedy: str
    labels: list[str]
    values: list[tuple[str, str]]
    """Each distinct value, after the subjects that gave it."""


def bringup_page(record: BringupRecord) -> str:
    facts, statuses = record.facts, _statuses(record)
    drawn = facts.gpu_devices or facts.devices
    slow_memory = _statuses(record, "memory_bandwidth", "siblings")
    slow_multiply = _statuses(record, "matrix_throughput", "siblings")

    def badge(gpu: Gpu) -> Badge:
        status = statuses.get(gpu_label(gpu), "pass")
        return Badge(gpu_label(gpu), status, status)

    return render(
        "bringup.html",
        record=record,
        facts=facts,
        machine=facts.machine,
        brief=machine_in_brief(facts.machine),
        counts=Counter(check.status for check in record.checks),
        problems=_problems(record),
        rows=_rows(record),
        slowest=_slowest(facts),
        statuses=statuses,
        throttled=_statuses(record, "throttling"),
        narrowed=_statuses(record, "pcie"),
        kernels=_kernels(record),
        topology=gpu_boxes(facts.machine, badge),
        pairs={link.gpus: link for link in facts.links if len(link.gpus) == 2},
        plots={
            "bandwidth": device_plots.memory_bandwidth(drawn, slow_memory),
            "flops": device_plots.matrix_throughput(drawn, slow_multiply),
            "rows": device_plots.row_cost([*drawn, *facts.devices[:1]] if facts.machine.gpus else drawn),
        },
        free_row_cost=FREE_ROW_COST,
        link_names=LINK_NAMES,
        gpu_label=gpu_label,
        pcie=describe,
    )


def bringup_summary(record: BringupRecord) -> list[str]:
    """Returns the report as a few lines of plain text, for the terminal or a ticket."""
    facts = record.facts
    lines = [f"{facts.hostname}: {machine_in_brief(facts.machine)}", record.verdict]
    for row in _problems(record):
        values = "; ".join(f"{who}: {value}" for who, value in row.values[:4])
        more = f"; and {len(row.values) - 4} more" if len(row.values) > 4 else ""
        lines.append(f"  {row.status.upper()}  {row.title}. {values}{more} (threshold: {row.threshold})")
        lines.append(f"        {row.remedy}")
    if slowest := _slowest(facts):
        where = f"{slowest.label}, the slowest" if len(facts.machine.gpus) > 1 else slowest.label
        lines.append(
            f"Measured on {where}: {bandwidth(slowest.bandwidth)}, {flops_text(slowest.flops)}, "
            f"free tokens in a verify: {known(slowest.free_tokens)}."
        )
    lines.append("Predicted for one stream:")
    width = min(40, max((len(each.model) for each in record.outlook), default=0))
    lines += [f"  {each.model:<{width}}  {_expectation(each)}" for each in record.outlook]
    after = ", once the failures are put right" if record.status == "fail" else ""
    lines += [f"Next{after}: {each.command}" for each in record.outlook[:1]]
    return [printable(line, 1000).replace("\n", " ") for line in lines]


def _expectation(prediction: ModelPrediction) -> str:
    if not prediction.fits:
        return "does not fit"
    return f"{number(prediction.speed)} tok/s, {prediction.mode} on {prediction.placement}"


def _slowest(facts: Facts) -> DeviceFigures | None:
    """Returns the GPU with the least bandwidth, or on a machine with none, the set of all cores."""
    measured = [each for each in facts.gpu_devices or facts.devices[:1] if each.bandwidth]
    return min(measured, key=lambda each: each.bandwidth or 0, default=None)


def _statuses(record: BringupRecord, *checks: str) -> dict[str, CheckStatus]:
    """Returns the worst status of each subject that warned or failed in `checks`, by default in any."""
    return {
        finding.subject: finding.status
        for check, finding in record.findings("warn", "fail")
        if not checks or check.name in checks
    }


def _kernels(record: BringupRecord) -> dict[str, bool]:
    """Returns, for each kernel, whether it passed on every device."""
    passed: dict[str, bool] = {}
    for device in record.facts.devices:
        for kernel in device.kernels:
            passed[kernel.name] = passed.get(kernel.name, True) and kernel.passed
    return passed


def _rows(record: BringupRecord) -> list[FindingGroup]:
    rows = []
    for check in record.checks:
        groups: dict[tuple[CheckStatus, str, str], dict[str, list[str]]] = {}
        for each in sorted(check.findings, key=lambda finding: get_args(CheckStatus).index(finding.status)):
            remedy = each.remedy if each.status in ("fail", "warn") else ""
            by_value = groups.setdefault((each.status, each.threshold, remedy), defaultdict(list))
            by_value[each.value].append(each.subject)
        for key, by_value in groups.items():
            labels = [label for group in by_value.values() for label in group]
            values = [(subjects(group), value) for value, group in by_value.items()]
            rows.append(FindingGroup(check.title, *key, labels, values))
    return rows


def _problems(record: BringupRecord) -> list[FindingGroup]:
    rows = _rows(record)
    return [row for status in ("fail", "warn") for row in rows if row.status == status]
