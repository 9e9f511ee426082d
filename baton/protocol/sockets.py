"""A ZeroMQ socket on an asyncio loop, with callbacks and no blocking."""

import asyncio
import logging
import sys
from collections.abc import Callable
from typing import Any

import zmq

log = logging.getLogger(__name__)

_READS_PER_TURN = 64
_COPIED_BYTES = 1 << 16
# These are plain numbers, since arithmetic on pyzmq's enums takes longer than sending a small message.
_EVENTS, _POLLIN, _LAST, _MORE = int(zmq.EVENTS), int(zmq.POLLIN), int(zmq.DONTWAIT), int(zmq.DONTWAIT | zmq.SNDMORE)


class Socket:
    """Wraps a ZeroMQ socket, and calls `deliver` on the event loop with the frames of each message."""

    def __init__(self, raw: zmq.Socket[bytes], deliver: Callable[[list[zmq.Frame]], object]) -> None:
        self.raw = raw
        self._deliver = deliver
        self._monitor: Socket | None = None
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(raw.FD, self._read)
        self._loop.call_soon(self._read)

    def watch(self, events: int, on_event: Callable[[int], None]) -> None:
        """Calls `on_event` with each of these connection events."""
        raw = self.raw.get_monitor_socket(events)
        self._monitor = Socket(raw, lambda frames: on_event(int.from_bytes(frames[0].bytes[:2], sys.byteorder)))

    def _read(self) -> None:
        for _ in range(_READS_PER_TURN):
            if not self._readable():
                return
            try:
                frames = [self.raw.recv(copy=False)]
                while frames[-1].more:
                    frames.append(self.raw.recv(copy=False))
                self._deliver(frames)
            except Exception:
                log.exception("a message could not be handled")
        self._loop.call_soon(self._read)

    def _readable(self) -> bool:
        return not self.raw.closed and bool(int(self.raw.get(_EVENTS)) & _POLLIN)

    def send(self, frames: list[Any]) -> bool:
        """Sends one message. Returns False if there is no peer to send it to."""
        if self.raw.closed:
            return False
        try:
            for number, frame in enumerate(frames, 1):
                self.raw.send(frame, _MORE if number < len(frames) else _LAST, copy=len(frame) < _COPIED_BYTES)
        except zmq.ZMQError as error:
            if error.errno not in (zmq.EAGAIN, zmq.EHOSTUNREACH):
                raise
            return False
        finally:
            # ZeroMQ's descriptor is edge-triggered, and a send can consume the edge of a message that has arrived.
            if self._readable():
                self._loop.call_soon(self._read)
        return True

    def close(self) -> None:
        if self.raw.closed:
            return
        if self._monitor:
            self.raw.disable_monitor()
            self._monitor.close()
        self._loop.remove_reader(self.raw.FD)
        self.raw.close(linger=0)
