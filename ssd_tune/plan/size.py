"""A deployment for one load, and its predicted service."""

from dataclasses import dataclass

from ssd_runtime.placement import Placement
from ssd_runtime.policy import Mode, Policy
from ssd_tune.measure.traffic import Arrivals


@dataclass(frozen=True, kw_only=True)
class Size:
    """Where no placement meets the limits, it has the nearest one's idle latencies, and no counts."""

    arrivals: Arrivals
    limits_met: bool
    placement: Placement
    max_batch: int
    kv_tokens: int
    """Of one replica, like `max_batch` and `in_flight`."""
    policy: Policy
    in_flight: float
    """The mean number of requests that run or wait."""
    mode: Mode
    draft_length: int
    """At `in_flight`, like `mode`. It is 0 for AR."""
    ttft_ms: float
    tpot_ms: float
    """A median, like `ttft_ms`."""
    tail_ttft_ms: float
    tail_tpot_ms: float
    """At the limits' percentile, like `tail_ttft_ms`."""
    simulated_requests: int
    replicas: int | None = None
    gpus: int | None = None
    cores: int | None = None
    """Those that run a model."""
    machines: int | None = None
    requests_per_second: float | None = None
    """Of all replicas, like the rates below."""
    tokens_per_second: float | None = None
    goodput: float | None = None
    """The requests a second that meet every limit."""
    highest_rate: float | None = None
    """Under random arrivals, the most requests a second at which the limits still hold."""
