"""A TCP relay on loopback that a test can hold up."""

import socket
import threading
from contextlib import suppress


class Proxy:
    """`allow` sets how many more bytes may pass in one direction; by default there is no limit."""

    def __init__(self, address):
        host, port = address.removeprefix("tcp://").split(":")
        self._target = host, int(port)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"tcp://127.0.0.1:{self._listener.getsockname()[1]}"
        self._sockets = [self._listener]
        self._allowance = {"forth": float("inf"), "back": float("inf")}
        self._changed = threading.Condition()
        threading.Thread(target=self._accept, daemon=True).start()

    def allow(self, count=float("inf"), direction="forth"):
        with self._changed:
            self._allowance[direction] = count
            self._changed.notify_all()

    def _accept(self):
        with suppress(OSError):
            while True:
                near = self._listener.accept()[0]
                far = socket.create_connection(self._target)
                self._sockets += [near, far]
                for arguments in ((near, far, "forth"), (far, near, "back")):
                    threading.Thread(target=self._relay, args=arguments, daemon=True).start()

    def _relay(self, source, sink, direction):
        with suppress(OSError):
            while data := source.recv(65536):
                while data:
                    with self._changed:
                        self._changed.wait_for(lambda: self._allowance[direction] > 0)
                        count = min(len(data), self._allowance[direction])
                        self._allowance[direction] -= count
                    sink.sendall(data[:count])
                    data = data[count:]
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for each in self._sockets:
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
            each.close()
        for direction in self._allowance:
            self.allow(direction=direction)
