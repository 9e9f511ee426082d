"""The HTTP port. The supervisor opens it first of all, and keeps it open while a router restarts."""

import errno
import os
import socket

from protocol.startup import StartupError

VARIABLE = "BATON_LISTENER_FD"


def listen(host: str, port: int) -> socket.socket:
    if VARIABLE in os.environ:
        return socket.socket(fileno=int(os.environ[VARIABLE]))
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise StartupError(f"port {port} is in use; stop what is using it, or choose another --port") from None
        raise StartupError(f"cannot listen on {host}:{port} ({error.strerror}); check --host and --port") from None


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
