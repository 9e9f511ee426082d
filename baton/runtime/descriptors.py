"""Raises the process's limit on open files."""

import resource
from contextlib import suppress


def allow_many_files() -> None:
    """Raises the soft limit, because each stream needs a socket and the usual limit is 1,024, or 256 on macOS."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in (1 << 20, 10240):  # macOS refuses more than 10,240, whatever its hard limit says
        allowed = wanted if hard < 0 else min(wanted, hard)  # a negative hard limit is no limit
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, allowed), hard))
            return
