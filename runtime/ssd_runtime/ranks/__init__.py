"""Tensor parallelism. Rank 0 is the caller's process; the others are its workers, or torchrun's processes.

Rank 0 tells the others what to run over a `Link` each, on which they may wait for ever. Only the tensors
inside a step go through torch.distributed.
"""

from ssd_runtime.hardware.job import job_for
from ssd_runtime.placement import Binding
from ssd_runtime.ranks.leader import Leader
from ssd_runtime.ranks.local import LocalFollowers
from ssd_runtime.ranks.nodes import TorchrunFollowers
from ssd_runtime.spec import EngineSpec, Options
from ssd_runtime.steps.rank_group import RankGroup


def start_ranks(spec: EngineSpec, binding: Binding, options: Options) -> RankGroup:
    """Starts the other ranks and returns while they start. The group's `connect` waits for them."""
    job = job_for(spec.placement.ranks)
    followers = (
        TorchrunFollowers(job, spec, binding, options) if job else LocalFollowers(spec, binding, options)
    )
    return Leader(followers, binding.ranks[0], options)
