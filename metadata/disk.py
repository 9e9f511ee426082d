"""What the processes of one machine need to know about a disk that may be full, or may lose its power."""

import errno
import os
from pathlib import Path

MEMORY = Path("/dev/shm")
"""Files here take no room on any disk. macOS has no such folder."""


def is_full(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


def sync(path: Path) -> None:
    """Makes a file, and its name in its folder, outlast a power cut."""
    for each in (path, path.parent):
        descriptor = os.open(each, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
