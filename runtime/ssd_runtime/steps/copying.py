"""Copies probabilities between a step's buffers, or to and from memory that a worker shares."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

Rows = Tensor | Sequence[Tensor]
"""A matrix, or its rows where they lie apart."""


def copy_rows(destination: Tensor, source: Rows) -> None:
    """Queues the copy. Where it is from a GPU to the host, wait for the GPU before reading."""
    if not isinstance(source, Tensor):
        for index, row in enumerate(source):
            copy_rows(destination[index], row)
    elif destination.is_cpu and source.is_cpu:
        np.copyto(destination.numpy(), source.numpy())  # torch would wake its own threads on our cores
    else:
        destination.copy_(source, non_blocking=True)
