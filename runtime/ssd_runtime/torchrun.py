"""What a program calls to run under torchrun. Importing this loads no torch."""

import os

from ssd_runtime.hardware.job import current_job


def share_job() -> None:
    """Makes each torchrun process but rank 0 serve as a rank and then exit. Only rank 0 returns."""
    if job := current_job():
        from ssd_runtime.ranks.nodes import join_job

        join_job(job)


def set_nccl_defaults() -> None:
    """Sets NCCL's default interface to loopback, unless the job spans machines, and turns off graph mixing.

    Only for a program that owns its process: NCCL reads the environment once, for all of its users.
    """
    # Mixing adds an event to every captured collective. It is needed only by a group that runs two graphs at
    # once, or a plain collective while a graph is pending. Ours use one stream, and `capture` waits for it.
    os.environ.setdefault("NCCL_GRAPH_MIXING_SUPPORT", "0")
    job = current_job()
    if job is None or job.nodes == 1:
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
