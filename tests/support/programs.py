"""Finds the servers that tests start, and fetches them without root if need be."""

import fcntl
import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import pytest

TOOLS = Path(__file__).parents[2] / ".tools"


def unavailable(reason):
    """A laptop may skip the test. CI may not."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


@contextmanager
def fetching():
    """Suites may run side by side, and only one at a time may put something into .tools."""
    TOOLS.mkdir(exist_ok=True)
    with (TOOLS / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def program(name, debian, conda):
    """The path of a program: from PATH, or else unpacked from Debian's or conda-forge's package into .tools."""
    with fetching():
        path, problems = _find(name, debian, conda)
    return path or unavailable(f"{name} is not installed and could not be fetched ({'; '.join(problems)})")


def environment(name):
    """In which an unpacked program finds the libraries that were unpacked beside it."""
    return os.environ | {"LD_LIBRARY_PATH": os.pathsep.join(map(str, (TOOLS / name).glob("usr/lib/*-linux-gnu")))}


@cache
def _find(name, debian, conda):
    folder = TOOLS / name
    search = os.pathsep.join(
        [os.environ.get("PATH", ""), *(str(folder / each) for each in ("usr/bin", "usr/sbin", "bin"))]
    )
    problems = []
    for fetch in (lambda: None, lambda: debian and _from_debian(debian, folder), lambda: _from_conda(conda, folder)):
        try:
            fetch()
        except (OSError, subprocess.SubprocessError) as error:
            problems.append(str(error))
            shutil.rmtree(folder, ignore_errors=True)
        if path := shutil.which(name, path=search):
            return path, []
    return None, problems


def _run(*command, cwd=None):
    subprocess.run(command, cwd=cwd, check=True, capture_output=True, timeout=180)


def _from_debian(packages, folder):
    with tempfile.TemporaryDirectory() as scratch:
        # Package lists of our own, because the system's may be stale and only root can renew them.
        (Path(scratch) / "partial").mkdir()
        apt = ["apt-get", "-o", f"Dir::State::Lists={scratch}", "-o", f"Dir::Cache={scratch}"]
        _run(*apt, "update")
        _run(*apt, "download", *packages.split(), cwd=scratch)
        folder.mkdir(parents=True, exist_ok=True)
        for archive in Path(scratch).glob("*.deb"):
            _run("dpkg", "-x", archive, folder)


def _from_conda(package, folder):
    _run("micromamba", "create", "--yes", "--prefix", folder, "--override-channels", "-c", "conda-forge", package)
