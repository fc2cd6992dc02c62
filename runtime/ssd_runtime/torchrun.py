"""What a program calls to run under torchrun. Importing this loads no torch."""

import os

from ssd_runtime.hardware.job import current_job


def share_job() -> None:
    """Makes each torchrun process but rank 0 serve as a rank and then exit. Only rank 0 returns."""
    if job := current_job():
        from ssd_runtime.ranks.nodes import join_job

        join_job(job)


def keep_nccl_on_loopback() -> None:
    """Sets NCCL's default interface to loopback, unless the job spans machines.

    Only for a program that owns its process: NCCL reads its interface from the environment, and once.
    """
    job = current_job()
    if job is None or job.nodes == 1:
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
