"""Finds the servers that tests start, and fetches them without root if need be.

`python3 -m tests.support.programs` fetches them all ahead of the tests. It needs only the standard library.
"""

import fcntl
import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from functools import cache
from pathlib import Path

TOOLS = Path(__file__).parents[2] / ".tools"
PACKAGES = {
    "etcd": ("etcd-server", "etcd"),
    "redis-server": ("redis-server redis-tools liblzf1 libjemalloc2 libatomic1", "redis-server"),
    "nginx": ("nginx", "nginx"),
    "prometheus": ("prometheus", "prometheus"),
    "promtool": ("prometheus", "prometheus"),
    "valkey-server": (None, "valkey-server"),
    "helm": (None, "kubernetes-helm"),
    "kube-apiserver": (None, "kubernetes-server"),
    "docker-compose": (None, "docker-compose"),
    "java": (None, "openjdk"),
}
"""For each program, its packages in Debian, and its package in conda-forge."""


def unavailable(reason):
    """A laptop may skip the test. CI may not."""
    import pytest

    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


@contextmanager
def fetching(name):
    """Tests run in several processes, and only one at a time may fetch the thing of this name."""
    TOOLS.mkdir(exist_ok=True)
    with (TOOLS / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def program(name):
    """The path of a program: from PATH, or else unpacked from Debian's or conda-forge's package into .tools."""
    path, problems = _find(name)
    return path or unavailable(f"{name} is not installed and could not be fetched ({'; '.join(problems)})")


def environment(name):
    """The variables with which an unpacked program finds the libraries that were unpacked beside it."""
    return os.environ | {"LD_LIBRARY_PATH": os.pathsep.join(map(str, _folder(name).glob("usr/lib/*-linux-gnu")))}


def _folder(name):
    return TOOLS / PACKAGES[name][1]


@cache
def _find(name):
    (debian, conda), folder = PACKAGES[name], _folder(name)
    search = os.pathsep.join(
        [os.environ.get("PATH", ""), *(str(folder / each) for each in ("usr/bin", "usr/sbin", "bin"))]
    )
    problems = []
    with fetching(folder.name):
        for fetch in (
            lambda: None,
            lambda: debian and _from_debian(debian, folder),
            lambda: _from_conda(conda, folder),
        ):
            try:
                fetch()
            except (OSError, subprocess.SubprocessError) as error:
                problems.append(str(error))
                shutil.rmtree(folder, ignore_errors=True)
            if path := shutil.which(name, path=search):
                return path, []
    return None, problems


def npm_package(name, version):
    """The folder of a package from npm, which is installed into .tools."""
    folder = TOOLS / f"{name.replace('/', '-')}-{version}"
    with fetching(folder.name):
        if not (package := folder / "node_modules" / name).exists():
            try:
                _run("npm", "install", "--prefix", folder, "--ignore-scripts", "--no-audit", f"{name}@{version}")
            except (OSError, subprocess.SubprocessError) as error:
                shutil.rmtree(folder, ignore_errors=True)
                unavailable(f"{name} could not be fetched with npm ({error})")
    return package


def _run(*command, cwd=None):
    subprocess.run(command, cwd=cwd, check=True, capture_output=True, timeout=180)


def _from_debian(packages, folder):
    # These package lists are our own, because the system's may be stale and only root can renew them.
    lists = TOOLS / "apt"
    apt = ["apt-get", "-o", f"Dir::State::Lists={lists}", "-o", f"Dir::Cache={lists}/cache"]
    with fetching("apt"), tempfile.TemporaryDirectory() as scratch:
        for name in ("partial", "cache"):
            (lists / name).mkdir(parents=True, exist_ok=True)
        try:
            _run(*apt, "download", *packages.split(), cwd=scratch)
        except subprocess.CalledProcessError:  # the lists are missing or old
            _run(*apt, "update")
            _run(*apt, "download", *packages.split(), cwd=scratch)
        folder.mkdir(parents=True, exist_ok=True)
        for archive in Path(scratch).glob("*.deb"):
            _run("dpkg", "-x", archive, folder)


def _from_conda(package, folder):
    with fetching("conda"):
        _run("micromamba", "create", "--yes", "--prefix", folder, "--override-channels", "-c", "conda-forge", package)


if __name__ == "__main__":
    for each in PACKAGES:
        found, reasons = _find(each)
        print(f"{each}: {found or '; '.join(reasons)}")
