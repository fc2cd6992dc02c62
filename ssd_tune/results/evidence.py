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

Role = Literal["ar", "sd", "ssd", "hand_set_ssd", "winner_default_tiles", "winner"]
ROLE_NAMES: dict[Role, str] = {
    "ar": "AR",
    "sd": "Best SD",
    "ssd": "Best SSD",
    "hand_set_ssd": "Hand-set SSD",
    "winner_default_tiles": "Winner, default tiles",
    "winner": "Winner",
}
INT8_SUFFIX = " (int8)"


@dataclass(frozen=True)
class Result:
    """A contender at one concurrency."""

    speed: Speed
    speedup: Interval | None
    """Over AR on its own best placement."""
    tokens_per_second_per_device: float
    """Per GPU, or per core where no GPU is used."""


@dataclass(frozen=True)
class Contender:
    role: Role
    placement: Placement
    draft: str | None
    """The draft's name, with INT8_SUFFIX if it is quantised."""
    policy: Policy
    label: str
    """The policy in a few words, such as "SSD K=3 adaptive 12"."""
    results: tuple[Result, ...]
    """By rising concurrency."""
    outputs: Agreement = "not_compared"
    replicas: int = 1
    """How many such engines this machine holds. Speed per node is this times the speed: a prediction."""
    meets_limits: bool | None = None


@dataclass(frozen=True)
class WorkloadSummary:
    name: str
    digest: str
    output_tokens: int
    temperature: float
    concurrency: tuple[int, ...]
    measured_tokens: int = 0
    """The output length that the confirm pass had time for. Its round r at concurrency c took held-out
    prompts r * c onward."""


@dataclass(frozen=True)
class Evidence:
    """A search's verdict and figures. An unconfirmed search gives its trials' figures, with no intervals."""

    verdict: str
    objective: str
    workload: WorkloadSummary
    confirmed: bool
    contenders: tuple[Contender, ...]
    trials: int
    seconds: float
    warnings: tuple[str, ...] = ()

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
