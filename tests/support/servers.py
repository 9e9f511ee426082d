"""A real Redis, a real nginx, and a server that takes any POST."""

import socket
import subprocess
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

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
    """A Redis server that has a password, and keeps its data across a kill."""

    _name = "redis-server"

    def __init__(self, folder, has_tls=False, **more):
        (self.port,) = free_ports(1)
        self.url = f"{'rediss' if has_tls else 'redis'}://:hush@127.0.0.1:{self.port}/0"
        binary = program(self._name)
        options = {"bind": "127.0.0.1", "port": self.port, "dir": folder, "appendonly": "yes", "requirepass": "hush"}
        if has_tls:
            options |= {"port": 0, "tls-port": self.port}
        options |= {name.replace("_", "-"): value for name, value in more.items()}
        self._command = [binary, *(str(word) for name, value in options.items() for word in (f"--{name}", value))]


class Nginx(_Server):
    """An nginx that sends requests to the URLs in turn, with its defaults for everything else."""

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
        self._command = [program("nginx"), "-p", folder, "-e", "stderr", "-c", folder / "nginx.conf"]


class Inbox(ThreadingHTTPServer):
    """Keeps whatever is posted to it, and answers with `status`."""

    def __init__(self):
        self.letters, self.status = [], 200
        inbox = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body, status = self.rfile.read(int(self.headers["content-length"])), inbox.status
                inbox.letters.append(SimpleNamespace(path=self.path, headers=self.headers, body=body, status=status))
                self.send_response(status)
                self.end_headers()

        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
