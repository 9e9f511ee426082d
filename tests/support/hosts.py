"""Several hosts on one machine: network namespaces on a bridge, which has no way out."""

import ctypes
import os
import subprocess
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import pytest

from tests.support.programs import unavailable

_NEW_NETWORK = 0x40000000


def _join(path):
    with Path(path).open("rb") as namespace:
        assert ctypes.CDLL(None).setns(namespace.fileno(), _NEW_NETWORK) == 0


class Host:
    """A network namespace. It is held by a child process, so it cannot outlive the test's process."""

    def __init__(self, stack, name, address):
        self.name, self.address = name, address
        command = ["unshare", "--net", "sh", "-c", "echo made; exec cat"]
        self._holder = stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        stack.callback(self._holder.kill)
        if not self._holder.stdout.readline():
            raise PermissionError("unshare --net was refused")
        self.pid = self._holder.pid
        self.join = partial(_join, f"/proc/{self.pid}/ns/net")

    def ip(self, *commands):
        script = "\n".join(commands).encode()
        subprocess.run(["nsenter", f"--target={self.pid}", "--net", "ip", "-batch", "-"], input=script, check=True)

    @contextmanager
    def entered(self):
        """Sockets, threads and child processes that this thread makes meanwhile are on this host."""
        with Path("/proc/thread-self/ns/net").open("rb") as home:
            self.join()
            try:
                yield
            finally:
                _join(f"/proc/{os.getpid()}/fd/{home.fileno()}")


class Network(ExitStack):
    def __init__(self):
        super().__init__()
        self._count = 0
        try:
            self._switch = Host(self, "switch", None)
            self._switch.ip("link add switch type bridge", "link set switch up")
        except PermissionError as error:
            self.close()
            pytest.skip(f"network namespaces are not permitted here ({error})")
        except (OSError, subprocess.CalledProcessError) as error:
            self.close()
            unavailable(f"network namespaces need util-linux and iproute2 ({error})")

    def add_host(self, name):
        self._count += 1
        host = Host(self, name, f"10.77.0.{self._count}")
        self._switch.ip(
            f"link add {name} type veth peer name eth0 netns {host.pid}", f"link set {name} master switch up"
        )
        host.ip(f"address add {host.address}/24 dev eth0", "link set eth0 up", "link set lo up")
        return host

    def isolate(self, *hosts, on=True):
        """Packets between these hosts vanish. Each still reaches all the others."""
        self._switch.ip(*(f"link set {h.name} type bridge_slave isolated {'on' if on else 'off'}" for h in hosts))

    def unplug(self, host):
        self._switch.ip(f"link set {host.name} nomaster")
