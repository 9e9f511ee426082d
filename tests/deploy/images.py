"""Builds the CPU image and runs containers of it, with no container engine and no image registry.

The base stands in for python:slim. It is Debian's minimal system with Debian's Python. The base and the layers are kept
in build/image, so a second run builds only what has changed.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path
from types import SimpleNamespace

import psutil

from tests.support.processes import wait_for
from tests.support.programs import unavailable

ROOT = Path(__file__).parents[2]
STORE = ROOT / "build/image"
BASE = "localhost/python-base"
BASE_PACKAGES = "python3,python3-dev,python3-venv,python-is-python3,ca-certificates,netbase"
USER = 10001


def buildah(*arguments, **options):
    command = ["buildah", "--root", STORE / "layers", "--runroot", STORE / "run", *map(str, arguments)]
    return subprocess.run(command, check=True, text=True, **options).stdout


def _output_of(*arguments):
    return buildah(*arguments, stdout=subprocess.PIPE).strip()


def _make_base():
    if BASE in _output_of("images", "--format", "{{.Name}}").split():
        return
    with tempfile.TemporaryDirectory(dir=STORE) as folder:
        system = Path(folder, "system")
        subprocess.run(
            ["debootstrap", "--variant=minbase", f"--include={BASE_PACKAGES}", "bookworm", system], check=True
        )
        for archive in system.glob("var/cache/apt/archives/*.deb"):
            archive.unlink()
        container = _output_of("from", "scratch")
        buildah("add", container, system, "/")
        buildah("config", "--env", "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", container)
        buildah("commit", "--rm", container, BASE)


def _pip_flags():
    """The flags with which pip, during the build, finds packages where this machine's pip does."""
    listed = subprocess.check_output([sys.executable, "-m", "pip", "config", "list"], text=True)
    pairs = (line.split("=", 1) for line in listed.splitlines())
    settings = {name.rpartition(".")[2]: value.strip("'") for name, value in pairs}
    settings = {name: settings[name] for name in ("index-url", "cert", "find-links") if name in settings}
    config = STORE / "pip.conf"
    config.write_text("[global]\n" + "".join(f"{name} = {value}\n" for name, value in settings.items()))
    paths = [Path(word) for value in settings.values() for word in value.split() if word.startswith("/")]
    flags = [f"--volume={config}:/etc/pip.conf:ro", *(f"--volume={path}:{path}:ro" for path in paths)]
    if with_torch := [path for path in paths if any(path.glob("torch-*cpu*.whl"))]:
        flags.append(f"--build-arg=TORCH_INDEX={with_torch[0].as_uri()}")
    return flags


def build(extras=""):
    """Builds the target `cpu`, and returns the image's name."""
    missing = [name for name in ("buildah", "debootstrap", "bwrap") if not shutil.which(name)]
    if missing or os.geteuid():
        unavailable("building the image needs root, and the packages buildah, debootstrap and bubblewrap")
    STORE.mkdir(parents=True, exist_ok=True)
    _make_base()
    name = f"localhost/baton:{extras.replace(',', '-') or 'plain'}"
    arguments = [f"--build-arg=PYTHON_IMAGE={BASE}", f"--build-arg=EXTRAS={extras}", *_pip_flags()]
    flags = ["--isolation=chroot", "--layers", "--pull=never", "--target=cpu", f"--tag={name}"]
    buildah("build", *flags, *arguments, "--file", ROOT / "deploy/Dockerfile", ROOT)
    buildah("rmi", "--prune")
    return name


class Containers(ExitStack):
    """Runs an image as the chart's pods do: as the image's user, with no capabilities, on a read-only root."""

    def __init__(self, image, folder):
        super().__init__()
        self._folder = folder
        self._config = json.loads(_output_of("inspect", "--type=image", image))["OCIv1"]["config"]
        container = _output_of("from", "--pull=never", image)
        self.callback(buildah, "rm", container)
        self.root = Path(_output_of("mount", container))

    def volume(self, name):
        """Returns an empty folder that belongs to the image's user."""
        (folder := self._folder / name).mkdir()
        os.chown(folder, USER, USER)
        return folder

    def start(self, name, *arguments, command=None, volumes=None, variables=None):
        """Starts the image's entry point, or else `command`, as the first process of a PID namespace."""
        sandbox = ["bwrap", "--unshare-pid", "--as-pid-1", "--ro-bind", self.root, "/", "--ro-bind", "/sys", "/sys"]
        sandbox += ["--proc", "/proc", "--dev", "/dev", "--ro-bind", "/etc/hosts", "/etc/hosts"]
        sandbox += ["--perms", "1777", "--tmpfs", "/dev/shm", "--perms", "1777", "--tmpfs", "/tmp"]
        for mount_point, folder in (volumes or {}).items():
            sandbox += ["--bind", folder, mount_point]
        sandbox += ["--chdir", self._config["WorkingDir"]]
        variables = dict(each.split("=", 1) for each in self._config["Env"]) | (variables or {})
        return self._launch(name, sandbox, [*(command or self._config["Entrypoint"]), *arguments], variables)

    def start_in(self, container, name, *command):
        """Starts a command in a running container, as `kubectl exec` and probes do."""
        target = wait_for(lambda: _has_left_root(container) and first_process(container), "the container")
        entering = ["nsenter", f"--target={target.pid}", "--mount", "--pid", "--root", "--wd"]
        return self._launch(name, entering, command, container.variables)

    def _launch(self, name, sandbox, command, variables):
        user, group = self._config["User"].split(":")
        confined = ["setpriv", f"--reuid={user}", f"--regid={group}", "--clear-groups", "--no-new-privs"]
        words = [*sandbox, *confined, "--inh-caps=-all", "--bounding-set=-all", *command]
        log = self._folder / f"{name}.log"
        with log.open("w") as file:
            process = subprocess.Popen(words, env=variables, stdin=subprocess.DEVNULL, stdout=file, stderr=file)
        self.callback(_end, process, log)
        return SimpleNamespace(process=process, log=log, variables=variables)


def _has_left_root(container):
    """The user changes last, so by then the container's file system is in place."""
    assert container.process.poll() is None, container.log.read_text()
    return any(each.uids().real == USER for each in psutil.Process(container.process.pid).children())


def first_process(container):
    (process,) = psutil.Process(container.process.pid).children()
    return process


def _end(process, log):
    if process.poll() is None:
        with suppress(psutil.NoSuchProcess):
            for each in psutil.Process(process.pid).children():
                each.kill()  # the whole namespace ends with its first process
        process.kill()
        process.wait()
    print(log.name, log.read_text()[-3000:])
