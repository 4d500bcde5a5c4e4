"""Binding the socket of an HTTP server."""

import os
import socket

from dawam.session.errors import UsageError


def listen(host: str, port: int, advice: str) -> socket.socket:
    """`advice` ends the error, and says which setting to change."""
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(address, family=family, backlog=2048)
    except (OSError, UnicodeError) as error:
        number = getattr(error, "errno", None) or 0
        cause = os.strerror(number) if number > 0 else "the name is not known"
        raise UsageError(f"cannot listen on {host}, port {port}: {cause}. {advice}") from None


def url_of(listening: socket.socket) -> str:
    """The URL at which this machine reaches the socket."""
    host, port = listening.getsockname()[:2]
    if host == "0.0.0.0":
        host = "127.0.0.1"
    elif ":" in host:
        host = f"[{host}]"
    return f"http://{host}:{port}/"
