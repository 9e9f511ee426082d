"""The lifeline: a socket from a child process to its supervisor.

The child sends its start-up progress, heartbeats and fatal error over it, one message on each line. The kernel closes
the other end however the supervisor ends, even by SIGKILL, and the child then exits.
"""

import os
import sys
import threading
from contextlib import suppress

VARIABLE = "BATON_LIFELINE_FD"


def attach() -> None:
    """Makes this process exit when its supervisor ends, if it has a supervisor."""
    if VARIABLE in os.environ:
        threading.Thread(
            target=_exit_when_closed, args=[int(os.environ[VARIABLE])], name="lifeline", daemon=True
        ).start()


def _exit_when_closed(descriptor: int) -> None:
    with suppress(OSError):
        os.read(descriptor, 1)
    os._exit(1)


def report(error: str) -> None:
    """Reports a fatal error in one line: to the supervisor, which prints it, or else on standard error."""
    if not send("error", error):
        print(f"baton: {error}", file=sys.stderr, flush=True)


def send(kind: str, text: str = "") -> bool:
    """Sends a message to the supervisor. Returns False if this process has no supervisor."""
    if VARIABLE not in os.environ:
        return False
    with suppress(OSError):
        os.write(int(os.environ[VARIABLE]), f"{kind} {' '.join(text.splitlines())}\n".encode(errors="replace"))
    return True
