"""What a program calls to run under torchrun. Importing this loads no torch."""

import os

from ssd_runtime.hardware.job import current_job


def share_job() -> None:
    """Under torchrun, return on rank 0 alone. Elsewhere, serve as a rank of its engines, and exit with it."""
    if job := current_job():
        from ssd_runtime.ranks.nodes import join_job

        join_job(job)


def keep_nccl_on_loopback() -> None:
    """For a program that owns its process. NCCL takes its interface from the environment only, and once."""
    job = current_job()
    if job is None or job.nodes == 1:
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
