"""Which devices each role uses: first by kind and count, then bound to this machine's own."""

from dataclasses import dataclass
from typing import Literal

from ssd_runtime.validation import check_choice, check_number


@dataclass(frozen=True)
class Placement:
    """Holds on any machine with the same hardware key."""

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
        check_number("placement.target_cores", self.target_cores, int(self.target == "cpu"), whole=True)
        check_number("placement.draft_cores", self.draft_cores, int(self.draft == "cpu"), whole=True)

    @property
    def draft_is_worker(self) -> bool:
        return self.draft in ("cpu", "gpu")

    @property
    def gpus(self) -> int:
        return self.ranks * (self.target == "gpu") + (self.draft == "gpu")

    @property
    def cores(self) -> int:
        return self.ranks * self.target_cores * (self.target == "cpu") + self.draft_cores * (
            self.draft == "cpu"
        )

    @property
    def devices(self) -> int:
        """The number of GPUs, or of cores where no GPU is used."""
        return self.gpus or self.cores

    def __str__(self) -> str:
        def counted(count: int, noun: str) -> str:
            return f"{count} {noun}{'s' * (count != 1)}"

        target = counted(self.ranks, "GPU")
        if self.target == "cpu":
            target = f"{self.ranks} x " * (self.ranks > 1) + counted(self.target_cores, "core")
        own = "1 GPU" if self.draft == "gpu" else counted(self.draft_cores, "core")
        return target + {"none": "", "shared": ", shared"}.get(self.draft, f" + {own}")


@dataclass(frozen=True)
class Device:
    name: str = "cpu"
    """A torch device: "cpu" or "cuda:N"."""
    cores: tuple[int, ...] = (0,)
    pin: bool = False
    """Whether threads are held on `cores`. If not, only their number counts."""


@dataclass(frozen=True)
class Binding:
    ranks: tuple[Device, ...]
    draft: Device | None = None
    """The draft worker's device; None if the placement has no worker."""
