"""A real Redis, and a real nginx."""

import socket
import subprocess
from contextlib import suppress

from tests.support.processes import free_ports, wait_for
from tests.support.programs import environment, program


class _Server:
    def _listens(self):
        assert self.process.poll() is None
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.port)):
            return True

    def start(self):
        self.process = subprocess.Popen(self._command, env=environment(self._name), stdout=subprocess.DEVNULL)
        wait_for(self._listens, f"{self._name} to start")

    def kill(self):
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()


class Redis(_Server):
    """It has a password, and keeps its data across a kill."""

    _name = "redis-server"

    def __init__(self, folder):
        (self.port,) = free_ports(1)
        self.url = f"redis://:hush@127.0.0.1:{self.port}/0"
        binary = program(self._name, "redis-server redis-tools liblzf1 libjemalloc2 libatomic1", "redis-server")
        options = {"bind": "127.0.0.1", "port": self.port, "dir": folder, "appendonly": "yes", "requirepass": "hush"}
        self._command = [binary, *(str(word) for name, value in options.items() for word in (f"--{name}", value))]


class Nginx(_Server):
    """Round robin, with nginx's defaults for everything else."""

    _name = "nginx"

    def __init__(self, folder, urls):
        (self.port,) = free_ports(1)
        self.url = f"http://127.0.0.1:{self.port}"
        servers = " ".join(f"server {url.removeprefix('http://')};" for url in urls)
        paths = " ".join(f"{kind}_temp_path {folder};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
        (folder / "nginx.conf").write_text(
            f"daemon off; master_process off; pid {folder}/nginx.pid; events {{}} http {{ access_log off; {paths}"
            f"upstream routers {{ {servers} }} server {{ listen 127.0.0.1:{self.port}; location / {{"
            "proxy_pass http://routers; add_header x-router $upstream_addr always; } } }"
        )
        self._command = [program("nginx", "nginx", "nginx"), "-p", folder, "-e", "stderr", "-c", folder / "nginx.conf"]
