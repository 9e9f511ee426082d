"""Functions for a local disk that may be full, or may lose power."""

import errno
import os
from pathlib import Path

MEMORY = Path("/dev/shm")
"""A folder in memory, whose files take no space on any disk. macOS does not have it."""


def is_full(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


def sync(path: Path) -> None:
    """Flushes a file and its directory entry to disk, so that both survive a power cut."""
    for each in (path, path.parent):
        descriptor = os.open(each, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
