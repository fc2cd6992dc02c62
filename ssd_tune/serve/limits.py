"""The server's own limits. The engine limits the context and the queue."""

from dataclasses import dataclass

from ssd_runtime.validation import check_number


@dataclass(frozen=True)
class Limits:
    max_body_bytes: int = 4 * 2**20
    max_n: int = 128
    drain_timeout: float = 25.0  # inside the 30 s that Kubernetes and Slurm allow by default
    max_total_logprobs: int = 2_000_000
    client_timeout: float = 60.0
    max_unread_bytes: int = 256 * 2**20

    def __post_init__(self) -> None:
        for name in ("max_body_bytes", "max_n", "max_total_logprobs", "max_unread_bytes"):
            check_number(name, getattr(self, name), 1, whole=True)
        check_number("drain_timeout", self.drain_timeout, 0)
        check_number("client_timeout", self.client_timeout, 0, above=True)
