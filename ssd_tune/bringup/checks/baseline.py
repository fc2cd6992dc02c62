"""This machine matches a known good one."""

from collections import Counter

from ssd_tune.bringup.checks import nvlink
from ssd_tune.bringup.checks.case import MACHINE, Case, Findings, Floor
from ssd_tune.bringup.checks.comparison import compare_device, compare_link
from ssd_tune.bringup.facts import Facts, gpu_label
from ssd_tune.bringup.record import BringupRecord, CheckStatus, Finding
from ssd_tune.wording import known, memory, timestamp

FLOOR = Floor(warn=0.85, fail=0.65)
REFERENCE = "the baseline"
LEAST_MEMORY = 0.97
OTHER_BASELINE = "Take the baseline from a healthy, idle machine of the same kind."
MEMORY_REMEDY = "Look for a missing or failed memory module with `dmidecode -t memory`."


def findings(case: Case) -> Findings:
    if case.baseline is None:
        return
    here, good = case.facts, case.baseline.facts
    yield from _baseline_status(case.baseline)
    yield from _inventory(here, good)
    yield from _nvlinks(here, good)
    for device in here.devices:
        nothing = Finding(device.label, "skipped", "nothing to compare", FLOOR.of(REFERENCE), OTHER_BASELINE)
        yield compare_device(device, good.devices, FLOOR, REFERENCE) or nothing
    yield from filter(None, (compare_link(link, good.links, REFERENCE) for link in here.links))


def _baseline_status(baseline: BringupRecord) -> Findings:
    failed = baseline.status == "fail"
    value = f"{baseline.facts.hostname}, {timestamp(baseline.created)}"
    if failed:
        value += ", which failed its own checks"
    yield Finding("Baseline", "warn" if failed else "pass", value, "did not fail", OTHER_BASELINE)


def _inventory(here: Facts, good: Facts) -> Findings:
    def listed(gpus: Counter[str]) -> str:
        return ", ".join(f"{count} × {name}" for name, count in gpus.items()) or "no GPU"

    ours, theirs = (Counter(gpu.name for gpu in facts.machine.gpus) for facts in (here, good))
    if ours or theirs:
        remedy = f"Find the missing GPUs with `nvidia-smi -L`. {OTHER_BASELINE}"
        yield Finding(MACHINE, "fail" if theirs - ours else "pass", listed(ours), listed(theirs), remedy)
    cpu, good_cpu = (f"{len(facts.machine.cpu.cores)} × {facts.machine.cpu.name}" for facts in (here, good))
    yield Finding(MACHINE, "pass" if cpu == good_cpu else "warn", cpu, good_cpu, OTHER_BASELINE)
    total, good_total = here.machine.memory.total, good.machine.memory.total
    status: CheckStatus = "pass" if total >= LEAST_MEMORY * good_total else "warn"
    yield Finding(MACHINE, status, f"{memory(total)} of memory", memory(good_total), MEMORY_REMEDY)
    versions, good_versions = ({**each.software, "driver": each.machine.driver} for each in (here, good))
    for name in ("driver", "torch", "triton"):
        if versions.get(name) != good_versions.get(name):
            value, wanted = (f"{name} {known(each.get(name))}" for each in (versions, good_versions))
            yield Finding(MACHINE, "warn", value, wanted, "Install the same version, or renew the baseline.")


def _nvlinks(here: Facts, good: Facts) -> Findings:
    """Fails a GPU with fewer NVLinks up than the baseline's. Siblings miss a fault that all share."""
    for gpu, health in here.gpu_health:
        wanted = min(good.nvlinks_up(gpu.name), default=0)
        if health.nvlinks_up is not None and health.nvlinks_up < wanted:
            value = f"{health.nvlinks_up} NVLinks up"
            yield Finding(gpu_label(gpu), "fail", value, f"{wanted}, as on the baseline", nvlink.REMEDY)
