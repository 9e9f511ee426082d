"""A small disk that a test can fill."""

import ctypes
import subprocess
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest

_NEW_MOUNTS = 0x20000


def _join(pid):
    with Path(f"/proc/{pid}/ns/mnt").open("rb") as namespace:
        assert ctypes.CDLL(None).setns(namespace.fileno(), _NEW_MOUNTS) == 0


def _fill(path):
    with path.open("ab", buffering=0) as file, suppress(OSError):
        while True:
            file.write(bytes(65536))


@contextmanager
def small_disk(folder, mib):
    """A disk that is mounted at `folder` for the processes that call `join`. It lives in a mount namespace."""
    folder.mkdir()
    script = f'mount -t tmpfs -o size={mib}m tmpfs "$0" && echo made && exec cat'
    command = ["unshare", "--mount", "sh", "-c", script, folder]
    try:
        holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    except FileNotFoundError:
        pytest.skip("a small disk needs util-linux")
    with holder:
        try:
            if not holder.stdout.readline():
                pytest.skip("mount namespaces are not permitted here")
            filler = Path(f"/proc/{holder.pid}/root{folder}/filler")
            yield SimpleNamespace(join=partial(_join, holder.pid), fill=partial(_fill, filler), free=filler.unlink)
        finally:
            holder.kill()
