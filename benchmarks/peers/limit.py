"""The speed that this machine's memory and multipliers allow, were nothing else to cost anything."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import astuple, dataclass
from typing import TYPE_CHECKING, TypeVar

from ssd_runtime.checkpoint.locate import read_config
from ssd_runtime.frozen import Opened
from ssd_runtime.spec import ModelSource, Options

if TYPE_CHECKING:
    from ssd_kernels.backend import Backend

Reading = TypeVar("Reading")


@dataclass(frozen=True)
class Pass:
    """One model's pass over its weights."""

    read_seconds: float
    row_seconds: float
    prompt_row_seconds: float  # a prompt's rows skip the head

    def seconds(self, rows: int) -> float:
        return max(self.read_seconds, rows * self.row_seconds)

    def best(self, other: "Pass") -> "Pass":
        """Returns the better of two readings in each part."""
        return Pass(*map(min, astuple(self), astuple(other)))


@dataclass(frozen=True)
class Limit:
    bandwidth: float
    multiply_rate: float
    target: Pass
    draft: Pass | None
    draft_length: int

    @property
    def plain(self) -> float:
        return 1 / self.target.seconds(1)

    @property
    def prefill(self) -> float:
        return 1 / self.target.prompt_row_seconds

    def best(self, other: "Limit | None") -> "Limit":
        """Returns the better of two readings in each part, since a disturbance can only lower one."""
        if other is None:
            return self
        return Limit(
            max(self.bandwidth, other.bandwidth),
            max(self.multiply_rate, other.multiply_rate),
            self.target.best(other.target),
            self.draft and other.draft and self.draft.best(other.draft),
            self.draft_length,
        )

    def speculative(self, tokens_per_round: float) -> float:
        """Returns the speed limit with a draft. The models share one memory bus, so their times add up."""
        drafting = self.draft_length * self.draft.seconds(1) if self.draft else 0
        return tokens_per_round / (self.target.seconds(self.draft_length + 1) + drafting)


def measure_bandwidth(opened: Opened) -> float:
    from ssd_kernels.profiling import read_bandwidth

    return _on_the_cores(opened, lambda backend: read_bandwidth(backend, seconds=1))


def measure_limit(opened: Opened) -> Limit:
    from ssd_kernels.profiling import multiply_rate

    spec, bandwidth = opened.spec, measure_bandwidth(opened)

    def one_pass(backend: "Backend", model: ModelSource) -> tuple[Pass, float]:
        shapes = read_config(model).shapes()
        rate = multiply_rate(backend, shapes.layer["down"].format)
        weights = sum(each.products * calls for each, calls in shapes.linear_calls.items())
        layers = weights - shapes.head.inputs * shapes.head.outputs
        return Pass(shapes.streamed_bytes / bandwidth, 2 * weights / rate, 2 * layers / rate), rate

    def measure(backend: "Backend") -> Limit:
        target, rate = one_pass(backend, spec.target)
        draft = one_pass(backend, spec.draft)[0] if spec.draft else None
        return Limit(bandwidth, rate, target, draft, spec.policy.at(1).lookahead)

    return _on_the_cores(opened, measure)


def _on_the_cores(opened: Opened, measure: Callable[["Backend"], Reading]) -> Reading:
    """Measures on the config's cores, on a thread of its own so that the peers inherit no pinning."""
    from ssd_runtime.placement import Device
    from ssd_runtime.steps.loading import open_device

    devices = [*opened.binding.ranks, *filter(None, [opened.binding.draft])]
    cores = tuple(dict.fromkeys(core for device in devices for core in device.cores))

    def run() -> Reading:
        device = Device("cpu", cores, devices[0].pin)
        with closing(open_device(opened.spec.numerics, device, Options())) as backend:
            backend.claim_thread()
            return measure(backend)

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(run).result()
