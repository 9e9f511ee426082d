"""Unpacks the GPU kit and runs its stages. It installs nothing, and needs no network.

python3 run.py                    # every stage that this machine can hold
python3 run.py --list
python3 run.py kernels model --out results --minutes 9
"""

import hashlib
import os
import sys
import tarfile
import tempfile
from pathlib import Path

CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "baton-gpu-kit")


def unpacked(name):
    """The same content goes to the same place, so that kernels which were compiled from it stay valid."""
    archive = Path(__file__).with_name(f"{name}.tar.xz")
    folder = CACHE / f"{name}-{hashlib.sha256(archive.read_bytes()).hexdigest()[:16]}"
    if not folder.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as scratch, tarfile.open(archive) as tar:
            tar.extractall(Path(scratch, name), filter="data")
            Path(scratch, name).rename(folder)
    return folder


def extend(variable, *folders):
    os.environ[variable] = os.pathsep.join([*map(str, folders), *filter(None, [os.environ.get(variable)])])


def main():
    if sys.version_info[:2] != (3, 12):
        sys.exit(
            "the kit's packages are built for Python 3.12; run it with that, or install Baton and use `make gpu-check`"
        )
    baton, packages = unpacked("baton"), unpacked("packages")
    extend("PYTHONPATH", baton, packages)
    extend("LIBRARY_PATH", packages / "stubs")
    os.execv(sys.executable, [sys.executable, "-P", "-m", "tests.gpu_kit.stages", *sys.argv[1:]])


if __name__ == "__main__":
    main()
