"""The listening socket of the HTTP API. The supervisor opens it first, and keeps it open while a router restarts."""

import atexit
import errno
import os
import shutil
import socket
import tempfile
from dataclasses import replace

from baton.launch.supervisor import Child
from baton.metadata import disk
from baton.router.settings import SHARED_FOLDER, HttpSettings
from baton.runtime.flags import as_variables
from baton.runtime.startup import StartupError

VARIABLE = "BATON_LISTENER_FD"


def listen(host: str, port: int) -> socket.socket:
    """Opens the socket, or takes the one that the supervisor has passed to this process."""
    if VARIABLE in os.environ:
        return socket.socket(fileno=int(os.environ[VARIABLE]))
    try:
        is_dual = host == "*" and socket.has_dualstack_ipv6()
        family = socket.AF_INET6 if is_dual or ":" in host else socket.AF_INET
        return socket.create_server(
            ("" if host == "*" else host, port), family=family, backlog=2048, dualstack_ipv6=is_dual
        )
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise StartupError(f"port {port} is in use; stop what is using it, or choose another --port") from None
        raise StartupError(f"cannot listen on {host}:{port} ({error.strerror}); check --host and --port") from None


def routers(http: HttpSettings, listener: socket.socket, variables: dict[str, str]) -> list[Child]:
    """Describes the router processes that accept their connections from this socket."""
    variables = variables | as_variables(replace(http, router_processes=1)) | {VARIABLE: str(listener.fileno())}
    if http.router_processes > 1:
        memory = disk.MEMORY if os.access(disk.MEMORY, os.W_OK) else None  # routers must start on a full disk too
        variables[SHARED_FOLDER] = tempfile.mkdtemp(prefix="baton-metrics-", dir=memory)
        atexit.register(shutil.rmtree, variables[SHARED_FOLDER], ignore_errors=True)
    return [
        Child("router", ["router"], _with_own_seed(variables, number), listener)
        for number in range(http.router_processes)
    ]


def _with_own_seed(variables: dict[str, str], number: int) -> dict[str, str]:
    """With one seed, all routers would give their first requests the same samples."""
    seed = variables.get("BATON_SAMPLING_SEED")
    return variables | {"BATON_SAMPLING_SEED": str(int(seed) + number)} if seed else variables


def url_of(listener: socket.socket, http: HttpSettings) -> str:
    """Returns the URL at which a client on this host reaches the socket."""
    host, port = listener.getsockname()[:2]
    if host == "0.0.0.0" or (host == "::" and http.host == "*"):
        host = "127.0.0.1"
    elif host == "::":
        host = "::1"
    scheme = "https" if http.ssl_certfile else "http"
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"
