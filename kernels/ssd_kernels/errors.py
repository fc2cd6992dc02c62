"""Errors that a back end raises for its caller to report."""

from collections.abc import Iterator
from contextlib import contextmanager


class BackendUnavailable(RuntimeError):
    """The back end cannot run here. The message names the cause and the remedy."""


class InvalidTile(ValueError):
    """The back end cannot run an op with these tile values."""


class StructMismatch(RuntimeError):
    """Python and C disagree on the size of a struct: a field was added or removed on one side only."""


@contextmanager
def allocating() -> Iterator[None]:
    """Raises MemoryError if an allocation fails. torch's CPU allocator has no error type of its own."""
    try:
        yield
    except RuntimeError as error:
        if type(error) is not RuntimeError:
            raise
        raise MemoryError(str(error)) from error
