"""Everything that a search can be told."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

from ssd_runtime.validation import check_number
from ssd_tune.search.objective import Objective
from ssd_tune.search.space import SearchSpace
from ssd_tune.settings import Duration, Group, ModelSettings
from ssd_tune.workloads.settings import WorkloadSettings

_A_MINUTE, _TEN_MINUTES = Duration(60), Duration(600)


@dataclass(frozen=True, kw_only=True)
class SearchSettings:
    model: Annotated[ModelSettings | None, Group()] = None
    """The target and its drafts. Required, unless from= gives them."""
    workload: Annotated[WorkloadSettings, Group("mixed")]
    """The prompts, output length, temperature and concurrency to tune for."""
    objective: Annotated[Objective, Group("latency")]
    """What counts as best."""
    space: Annotated[SearchSpace, Group("default")]
    """What is searched."""
    budget: Duration = _TEN_MINUTES
    """The most time that the search may take, downloads aside."""
    out: Path = Path("run")
    """The folder for tuned.json, the report and the study. The same command resumes from it."""
    from_: Path | None = None
    """An earlier tuned.json. Its placements, tiles and strategies are the starting point."""
    storage: str | None = field(default=None, repr=False)
    """postgresql://USER@HOST/DATABASE, to share one search among machines. By default, a file in out."""
    deterministic: bool = True
    """false lets kernels sum in any order: faster on GPUs, but a near-tie may then differ between modes."""
    max_batch: int = 8
    """The most requests that the tuned engine decodes at once; at least the workload's concurrency."""
    max_context: int = 4096
    """The longest request that the tuned engine takes; at least the workload's longest."""
    trial_timeout: Duration = _A_MINUTE
    """How far a trial may overrun ten times its estimate before it counts as hung."""
    seed: int = 0
    """Changes nothing: the sampler draws nothing at random. workload.seed picks other prompts."""
    cache_dir: Path | None = None
    """For compiled kernels and the results of passes. By default, the user's cache folder."""
    fast_paths: bool = True
    """false keeps a GPU to the plain paths, and skips the fast ones' checks."""

    def __post_init__(self) -> None:
        check_number("max_batch", self.max_batch, 1, 1024, whole=True)
        check_number("max_context", self.max_context, 2, whole=True)
        check_number("trial_timeout", self.trial_timeout, 0, above=True)
        check_number("seed", self.seed, 0, 2**31 - 1, whole=True)
