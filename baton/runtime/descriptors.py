"""Lifts the limit on open files."""

import resource
from contextlib import suppress


def allow_many_files() -> None:
    """Each stream is a socket, and the usual soft limit is 1,024, or 256 on macOS."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in (1 << 20, 10240):  # macOS refuses more than its own limit, whatever the hard one says
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted if hard < 0 else min(wanted, hard)), hard))
            return
