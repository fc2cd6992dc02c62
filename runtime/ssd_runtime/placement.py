"""Which devices each role uses: first by kind and count, then bound to this machine's own."""

from dataclasses import dataclass, replace
from typing import Literal

from ssd_runtime.validation import check_choice, check_number
from ssd_runtime.wording import counted


@dataclass(frozen=True)
class Placement:
    """The kind and number of each role's devices. It holds on any machine with the same hardware key."""

    target: Literal["cpu", "gpu"] = "cpu"
    ranks: int = 1
    """The tensor-parallel degree."""
    target_cores: int = 1
    """Cores for each rank, if the target is on the CPU."""
    draft: Literal["none", "shared", "cpu", "gpu"] = "none"
    """`shared` runs in rank 0's process and allows AR and SD. `cpu` and `gpu` are a worker with a device of
    its own, and allow SSD too."""
    draft_cores: int = 0

    def __post_init__(self) -> None:
        check_choice("placement.target", self.target, ("cpu", "gpu"))
        check_choice("placement.draft", self.draft, ("none", "shared", "cpu", "gpu"))
        check_number("placement.ranks", self.ranks, 1, whole=True)
        least_cores = 1 if self.target == "cpu" else 0
        check_number("placement.target_cores", self.target_cores, least_cores, whole=True)
        check_number("placement.draft_cores", self.draft_cores, 1 if self.draft == "cpu" else 0, whole=True)

    @property
    def draft_is_worker(self) -> bool:
        return self.draft in ("cpu", "gpu")

    @property
    def gpus(self) -> int:
        target = self.ranks if self.target == "gpu" else 0
        return target + 1 if self.draft == "gpu" else target

    @property
    def cores(self) -> int:
        target = self.ranks * self.target_cores if self.target == "cpu" else 0
        return target + self.draft_cores if self.draft == "cpu" else target

    @property
    def devices(self) -> int:
        """The number of GPUs, or of cores where no GPU is used."""
        return self.gpus or self.cores

    def without_draft(self) -> "Placement":
        return replace(self, draft="none", draft_cores=0)

    def __str__(self) -> str:
        target = counted(self.ranks, "GPU")
        if self.target == "cpu":
            cores = counted(self.target_cores, "core")
            target = f"{self.ranks} x {cores}" if self.ranks > 1 else cores
        draft = {"none": "", "shared": ", shared", "gpu": " + 1 GPU"}
        return target + draft.get(self.draft, f" + {counted(self.draft_cores, 'core')}")


@dataclass(frozen=True)
class Device:
    name: str = "cpu"
    """A torch device: "cpu" or "cuda:N"."""
    cores: tuple[int, ...] = (0,)
    pin: bool = False
    """Whether threads are held on `cores`. If not, only their number counts."""

    @property
    def pinned_cores(self) -> tuple[int, ...]:
        return self.cores if self.pin else ()


@dataclass(frozen=True)
class Binding:
    ranks: tuple[Device, ...]
    draft: Device | None = None
    """The draft worker's device; None if the placement has no worker."""
