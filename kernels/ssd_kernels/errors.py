"""Errors that a back end raises for its caller to report."""


class BackendUnavailable(RuntimeError):
    """The back end cannot run here. The message names the cause and the remedy."""


class InvalidTile(ValueError):
    """The back end cannot run an op with these tile values."""


class StructMismatch(RuntimeError):
    """Python and C disagree on the size of a struct: a field was added or removed on one side only."""
