"""A TCP relay on loopback that a test can hold up."""

import socket
import threading
import time
from contextlib import suppress


class Proxy:
    """`allow` limits how many more bytes may pass in one direction, and `throttle` how fast they pass."""

    def __init__(self, address, port=0):
        host, _, target_port = address.partition("//")[2].rpartition(":")
        self._target = host, int(target_port)
        self._listener = socket.create_server(("127.0.0.1", port))
        self.address = f"tcp://127.0.0.1:{self._listener.getsockname()[1]}"
        self._sockets = []
        self._refusing = False
        self.seen = bytearray()
        self._allowance = {"forth": float("inf"), "back": float("inf")}
        self._rates = {}
        self._changed = threading.Condition()
        threading.Thread(target=self._accept, daemon=True).start()

    def allow(self, count=float("inf"), direction="forth"):
        with self._changed:
            self._allowance[direction] = count
            self._changed.notify_all()

    def throttle(self, bytes_per_second, direction="forth"):
        """A rate of None lifts the limit."""
        self._rates[direction] = bytes_per_second

    def cut(self):
        """Ends every connection, and takes none until `mend`."""
        self._refusing = True
        while self._sockets:
            _close(self._sockets.pop())

    def mend(self):
        self._refusing = False

    def _accept(self):
        with suppress(OSError):
            while True:
                self._connect(self._listener.accept()[0])

    def _connect(self, near):
        try:
            if self._refusing:
                raise ConnectionRefusedError
            far = socket.create_connection(self._target)
        except OSError:
            near.close()
            return
        self._sockets += [near, far]
        for arguments in ((near, far, "forth"), (far, near, "back")):
            arguments[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=self._relay, args=arguments, daemon=True).start()

    def _relay(self, source, sink, direction):
        with suppress(OSError):
            while data := source.recv(4096 if self._rates.get(direction) else 65536):
                self.seen += data
                if rate := self._rates.get(direction):
                    time.sleep(len(data) / rate)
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
        _close(self._listener)
        self.cut()
        for direction in self._allowance:
            self.allow(direction=direction)


def _close(each):
    with suppress(OSError):
        each.shutdown(socket.SHUT_RDWR)
    each.close()


def second_loopback():
    """An address to hide a server at, while a proxy takes its port on 127.0.0.1."""
    with suppress(OSError), socket.create_server(("127.0.0.2", 0)):
        return "127.0.0.2"
    return "::1"
