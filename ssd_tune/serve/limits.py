"""The server's own limits. The engine limits the context and the queue."""

from dataclasses import dataclass

from ssd_runtime.validation import check_number


@dataclass(frozen=True)
class Limits:
    max_body_bytes: int = 4 * 2**20
    max_n: int = 128
    drain_timeout: float = 25.0  # inside the 30 s that Kubernetes and Slurm allow by default

    def __post_init__(self) -> None:
        check_number("max_body_bytes", self.max_body_bytes, 1, whole=True)
        check_number("max_n", self.max_n, 1, whole=True)
        check_number("drain_timeout", self.drain_timeout, 0)
