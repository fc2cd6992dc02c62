"""Reads this process's place in a torchrun job from the environment."""

import math
import os
import sys
from dataclasses import dataclass


@dataclass(frozen=True)
class Job:
    rank: int
    size: int
    local_rank: int
    local_size: int
    """The processes on this node."""
    node: int
    first_node: str
    """The address of rank 0's node."""
    attempt: str

    @property
    def nodes(self) -> int:
        return math.ceil(self.size / self.local_size)


def current_job() -> Job | None:
    """Returns the torchrun job of several processes that this one belongs to, if any.

    A program that has made a default process group has its own use for the job's processes: it gets None.
    """
    distributed = sys.modules.get("torch.distributed")
    if "TORCHELASTIC_RUN_ID" not in os.environ or int(os.environ["WORLD_SIZE"]) == 1:
        return None
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        return None
    numbers = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK")
    rank, size, local_rank, local_size, node = (int(os.environ[name]) for name in numbers)
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    return Job(rank, size, local_rank, local_size, node, os.environ["MASTER_ADDR"], attempt)


def job_for(ranks: int) -> Job | None:
    """Returns the torchrun job if it has one process for each rank. Other degrees use local workers."""
    job = current_job()
    return job if job is not None and job.size == ranks else None
