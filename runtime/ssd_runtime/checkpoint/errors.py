"""Errors of the hub, in a module that is quick to import."""

from ssd_runtime.errors import InputError


class HubClosed(InputError):
    """Offline mode is on or the hub refuses access, so asking again would not help."""
