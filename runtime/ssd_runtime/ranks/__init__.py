"""Tensor parallelism. Rank 0 is the caller's process; the others are its workers, or torchrun's processes.

Rank 0 tells the others what to run over a `Link` each, on which they may wait for ever. Only the tensors
inside a step go through torch.distributed.
"""

from ssd_runtime.placement import Binding
from ssd_runtime.ranks.leader import Leader
from ssd_runtime.ranks.local import WorkerCrew
from ssd_runtime.ranks.nodes import JobCrew
from ssd_runtime.spec import EngineSpec, Options
from ssd_runtime.steps.rank_group import RankGroup
from ssd_runtime.torchrun import job_for


def start_ranks(spec: EngineSpec, binding: Binding, options: Options) -> RankGroup:
    """Returns while the other ranks are still loading; the group's first `barrier` waits for them."""
    job = job_for(spec.placement.ranks)
    crew = JobCrew(job, spec, binding, options) if job else WorkerCrew(spec, binding, options)
    return Leader(crew, binding.ranks[0], options)
