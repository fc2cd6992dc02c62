"""What was measured for a frozen file. It holds no prompt text and no password."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Literal

from pydantic import TypeAdapter, ValidationError

from ssd_runtime.errors import InputError
from ssd_runtime.placement import Placement
from ssd_runtime.policy import Policy
from ssd_tune.measure import Interval, Speed
from ssd_tune.measure.equality import Agreement as Agreement
from ssd_tune.results.service import Latency as Latency
from ssd_tune.results.service import UnderLoad
from ssd_tune.results.weights import TargetWeights

Role = Literal["ar", "sd", "ssd", "chain", "hand_set_ssd", "winner_default_tiles", "winner"]
ROLE_NAMES: dict[Role, str] = {
    "ar": "AR",
    "sd": "Best SD",
    "ssd": "Best SSD",
    "chain": "Best fixed chain",
    "hand_set_ssd": "Hand-set SSD",
    "winner_default_tiles": "Winner, default tiles",
    "winner": "Winner",
}
INT8_SUFFIX = " (int8)"


@dataclass(frozen=True)
class WallClock:
    """Whole requests on held-out prompts, as a check of the estimate."""

    requests: int
    tokens: int
    tokens_per_second: float
    ratio: Interval
    """Their speed over the estimate's for the same prompts at the same time."""
    agrees: bool
    followed: bool = False
    """Whether the row's speed is the estimate times `ratio`. It takes repeated requests that disagree."""


@dataclass(frozen=True)
class Result:
    """A contender at one concurrency."""

    speed: Speed
    speedup: Interval | None
    """Over AR on its own best placement."""
    tokens_per_second_per_device: float
    """Per GPU, or per core where no GPU is used."""
    objective: float | None = None
    """What the objective maximises, in tokens per second: with prefill, or per device, if it says so."""
    latencies: tuple[Latency, ...] = ()
    """One for each limit."""
    shared_with: Role | None = None
    """An earlier row with the same setting here, whose figures these are."""
    wall_clock: WallClock | None = None
    over_chain: Interval | None = None
    """For a winner whose proposals vary in size: its speed over the best fixed chain's."""


@dataclass(frozen=True)
class Contender:
    role: Role
    placement: Placement
    draft: str | None
    """The draft's name, with INT8_SUFFIX if it is rounded. A self draft is "self (int4)" or "self (int8)"."""
    policy: Policy
    label: str
    """The policy in a few words, such as "SSD K=3 adaptive 12"."""
    results: tuple[Result, ...]
    """By rising concurrency."""
    outputs: Agreement = "not_compared"
    replicas: int = 1
    """How many such engines this machine holds. Speed per node is this times the speed: a prediction."""
    meets_limits: bool | None = None
    """None if there are no limits, or if some were not measured and no measured one is missed."""
    loads: tuple[UnderLoad, ...] = ()
    """The whole policy serving the workload's traffic."""
    max_batch: int | None = None
    prefill_chunk: int | None = None
    capacity: float | None = None
    """The most requests a second at which the simulator keeps to the limits, under that objective."""
    curve: tuple[UnderLoad, ...] = ()
    """Simulated, by rising rate."""


@dataclass(frozen=True)
class WorkloadSummary:
    name: str
    digest: str
    output_tokens: int
    temperature: float
    concurrency: tuple[int, ...]
    measured_tokens: int = 0
    """The output length that the search had time for."""
    prompt_tokens: tuple[int, int] | None = None
    """The median and the longest prompt."""
    prompts: int = 0
    with_tools: int = 0
    with_grammar: int = 0
    from_rows: tuple[str, ...] = ()
    """The sampling settings that requests took from their rows. The two above are then the highest."""
    requests: int = 0
    shared_prefix: float | None = None
    """The share of the prompts' tokens that a prefix cache can hold."""
    filled: bool = False
    """Whether it is a trace of lengths, whose prompts were filled from real ones."""
    rate: tuple[float | Literal["trace"], ...] = ()
    """The rates at which the winner was judged. With any, `concurrency` is only the batch sizes timed."""


@dataclass(frozen=True)
class Evidence:
    """A search's verdict and figures."""

    verdict: str
    objective: str
    workload: WorkloadSummary
    confirmed: bool
    contenders: tuple[Contender, ...]
    trials: int
    seconds: float
    warnings: tuple[str, ...] = ()
    tile_gains: tuple[Interval, ...] | None = None
    """The winner's speed over its speed on default tiles, by rising concurrency. Empty if it runs on the
    default tiles, and None if that was not measured."""
    weights: TargetWeights | None = None
    """None for a target in floats."""

    def contender(self, role: Role) -> Contender | None:
        return next((each for each in self.contenders if each.role == role), None)

    def to_json(self) -> dict[str, Any]:
        document: dict[str, Any] = TypeAdapter(Evidence).dump_python(self, mode="json")
        return document

    @staticmethod
    def from_json(document: object) -> "Evidence | None":
        """Parses a frozen file's evidence; None if no search wrote it. Raises InputError if it is damaged."""
        names = {each.name for each in fields(Evidence)}
        if document is None or (isinstance(document, Mapping) and names.isdisjoint(document)):
            return None
        try:
            return TypeAdapter(Evidence).validate_python(document)
        except ValidationError as error:
            first = error.errors()[0]
            where = ".".join(map(str, ("evidence", *first["loc"])))
            problem = f"The frozen file's evidence is damaged. {where}: {first['msg']}."
            raise InputError(f"{problem} Restore the file, or search again.") from None
