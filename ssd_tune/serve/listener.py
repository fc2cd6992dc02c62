"""The server's socket. It is opened before the models load, so that a taken port is reported at once."""

import errno
import ipaddress
import socket

from ssd_runtime.errors import InputError
from ssd_runtime.validation import check_number

_REMEDIES = {
    errno.EADDRINUSE: "Stop what is using it, or choose another with port=.",
    errno.EACCES: "Choose a port above 1023.",
}


def listen(host: str, port: int) -> socket.socket:
    """Returns a listening socket. Port 0 takes any free port."""
    check_number("port", port, 0, 65535, whole=True)
    try:
        found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
        family, _, _, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        listener = socket.create_server(address, family=family, backlog=2048)
    except (OSError, UnicodeError) as error:
        number = getattr(error, "errno", None)
        cause = getattr(error, "strerror", "not a name")
        if number == errno.EADDRINUSE:
            cause = "the port is taken"
        remedy = _REMEDIES.get(number or 0, "Give host= an address of this machine, such as 127.0.0.1.")
        raise InputError(f"Cannot listen on {host!r}, port {port}: {cause}. {remedy}") from None
    # Connections inherit this. Without it a token can wait 40 ms for the previous one's acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def is_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback
