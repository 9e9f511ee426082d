"""A child process's socket to its supervisor.

The child reports its start-up over it, a line each. The system closes the other end however the
supervisor ends, SIGKILL included, and the child then exits.
"""

import os
import sys
import threading
from contextlib import suppress

VARIABLE = "BATON_LIFELINE_FD"


def attach() -> None:
    if VARIABLE in os.environ:
        threading.Thread(target=_exit_when_cut, args=[int(os.environ[VARIABLE])], name="lifeline", daemon=True).start()


def _exit_when_cut(descriptor: int) -> None:
    with suppress(OSError):
        os.read(descriptor, 1)
    os._exit(1)


def report(error: str) -> None:
    """The one line with which a process ends, for its supervisor to print if it has one."""
    if not send("error", error):
        print(f"baton: {error}", file=sys.stderr, flush=True)


def send(kind: str, text: str = "") -> bool:
    """False if there is no supervisor to tell."""
    if VARIABLE not in os.environ:
        return False
    with suppress(OSError):
        os.write(int(os.environ[VARIABLE]), f"{kind} {' '.join(text.splitlines())}\n".encode(errors="replace"))
    return True
