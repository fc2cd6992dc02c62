"""The origins of web pages, as `cors_origins` names them."""

import re
from difflib import get_close_matches

from ssd_runtime.errors import InputError

_ORIGIN = re.compile(r"([a-z][a-z0-9+.-]*)://([a-z0-9_.-]+|\[[0-9a-f:]+\])(?::([0-9]{1,5}))?/?")
_DEFAULT_PORTS = {"http": 80, "https": 443}


def parse_origin(text: str) -> str:
    """Returns an origin as a browser spells it, since the two are compared letter by letter."""
    typed = text.strip().lower()
    if typed == "*":
        return typed
    if match := _ORIGIN.fullmatch(typed):
        scheme, host, port = match.groups()
        # Extensions and desktop apps have schemes of their own.
        misspelt = scheme not in _DEFAULT_PORTS and get_close_matches(scheme, _DEFAULT_PORTS, cutoff=0.7)
        if not misspelt and int(port or 0) <= 65535:
            has_own_port = port is not None and int(port) != _DEFAULT_PORTS.get(scheme)
            return f"{scheme}://{host}:{int(port)}" if has_own_port else f"{scheme}://{host}"
    raise InputError(
        f"cors_origins has {text!r}, which is no origin. Give a scheme, an ASCII host and perhaps a port, "
        "with no path or wildcard, such as http://localhost:3000. A lone * allows any."
    )
