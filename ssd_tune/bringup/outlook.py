"""What to expect of each model here, predicted from the figures just measured."""

from collections import defaultdict
from collections.abc import Iterable
from statistics import median

from ssd_tune.bringup.facts import Facts
from ssd_tune.bringup.record import ModelPrediction
from ssd_tune.plan import Demand, Figures, Plan
from ssd_tune.wording import percent


def planning_figures(facts: Facts) -> Figures:
    """Returns the measured rates for the planner. It uses its stated rate for any that is None."""
    gpus = [device for device in facts.gpu_devices if not device.disturbed] or facts.gpu_devices
    by_cores = sorted((device for device in facts.devices if device.cores), key=lambda device: device.cores)
    whole, core = (by_cores[-1], by_cores[0]) if by_cores and by_cores[0].cores == 1 else (None, None)
    wanted = [link for link in facts.links if link.all_reduce and bool(link.gpus) == bool(facts.machine.gpus)]
    widest = max(wanted, key=lambda link: len(link.gpus), default=None)
    return Figures(
        gpu_bandwidth=_typical((device.kind, device.bandwidth) for device in gpus),
        gpu_flops=_typical((device.kind, device.flops) for device in gpus),
        all_reduce_seconds=widest.latency if widest else None,
        link_bandwidth=widest.bandwidth if widest else None,
        core_bandwidth=core.bandwidth if core else None,
        cpu_bandwidth=whole.bandwidth if whole else None,
        core_flops=core.flops if core else None,
    )


def _typical(figures: Iterable[tuple[str, float | None]]) -> float | None:
    """Returns the median figure of the slowest kind of GPU."""
    by_kind = defaultdict(list)
    for kind, figure in figures:
        if figure:
            by_kind[kind].append(figure)
    return min(map(median, by_kind.values()), default=None)


def predict(name: str, plan: Plan, arguments: str) -> ModelPrediction:
    """Returns the prediction for a plan's best placement. `arguments` select the model on a command line."""
    best = plan.best
    if best is None:
        command = f"ssd-tune plan {arguments} hardware=8xh100"
        return ModelPrediction(name, False, command=command, reason=plan.shortfall)
    return ModelPrediction(
        model=name,
        fits=True,
        placement=str(best.placement),
        mode=best.mode.upper(),
        speed=best.speed,
        plain_speed=max((each.speeds["ar"] for each in plan.options if "ar" in each.speeds), default=None),
        replicas=best.replicas,
        node_speed=best.node_speed,
        command=f"ssd-tune search {arguments}",
    )


def basis(facts: Facts, figures: Figures, failed: bool) -> str:
    measured = figures.gpu_bandwidth if facts.machine.gpus else figures.cpu_bandwidth
    source = "the rates just measured" if measured else "stated rates, since none could be measured"
    main = facts.gpu_devices or facts.devices
    text = (
        f"Predicted for one stream from {source}, assuming that the target keeps "
        f"{percent(Demand.acceptance)} of drafted tokens. A search measures the real speed."
    )
    if measured and all(each.disturbed for each in main if each.bandwidth):
        text += " Other work was running, so these may be too low."
    if failed:
        text += " Put the failed checks right first."
    return text
