"""`make gpu-rehearsal`: runs the packed kit on the CPU, with no network, among only the GPU host's packages.

The first run installs those, with a CUDA build of torch: about 6 GB in the user's cache.
"""

import hashlib
import os
import subprocess
import sys
import tempfile

from tests.gpu_kit.build import CACHE, HERE, KIT, ROOT, cuda_home

PACKAGES = HERE / "host_packages.txt"
OFFLINE = ["unshare", "--net", "--map-root-user", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


def host_python():
    folder = CACHE / f"host-{hashlib.sha256(PACKAGES.read_bytes()).hexdigest()[:16]}"
    if not (folder / "installed").exists():
        try:  # pyenv finds an installed 3.12 only if it is asked for
            command = ["python3.12", "-m", "venv", "--clear", folder]
            subprocess.run(command, env=os.environ | {"PYENV_VERSION": "3.12"}, check=True)
        except (OSError, subprocess.CalledProcessError):
            sys.exit("the rehearsal needs python3.12 on the PATH, with its venv module")
        subprocess.run([folder / "bin/pip", "install", "-qq", "--no-deps", "--requirement", PACKAGES], check=True)
        (folder / "installed").touch()
    return folder / "bin/python"


def main():
    python = host_python()
    with tempfile.TemporaryDirectory() as home:  # it has no models, no compiled kernels and no checkout
        variables = {"PATH": os.environ["PATH"], "HOME": home, "CUDA_HOME": cuda_home(), "CI": "true"}
        command = [python, KIT / "run.py", "--rehearse", "--out", ROOT / "build/gpu-rehearsal", *sys.argv[1:]]
        return subprocess.run([*OFFLINE, *command], env=variables, cwd=home).returncode


if __name__ == "__main__":
    sys.exit(main())
