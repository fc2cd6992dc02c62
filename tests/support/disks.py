"""A stand-in for a full disk, which needs no right to mount one."""

import resource
from contextlib import contextmanager


@contextmanager
def full_disk(size):
    """Inside the block no file grows past `size` bytes, in this process or in those that it starts."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (int(size), before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
