"""Cuts a large message into fragments, and joins them again. This module does no I/O.

ZeroMQ takes only a whole frame as a sign of life, and no ping can pass a frame that is on its way. So on a slow link,
one large frame would look like a frozen peer. A fragment is two frames: a header, and a part of the encoded message.
"""

import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

import zmq

_MIN_FRAGMENT_BYTES = 64 << 10
_MAX_FRAGMENTS = 256
"""Each fragment costs both event loops some time, so the fragments of a very large message are larger."""
_MARK = b"\xc1fragment"  # no MessagePack value begins with 0xC1
_HEADER = struct.Struct(f"!{len(_MARK)}sQQ")
RECEIPT = b"\xc1receipt"
"""The frame with which a listener says that the fragments of a message are still arriving."""


class Fragment(NamedTuple):
    offset: int
    total: int
    """The number of bytes in the whole message."""
    data: memoryview

    @classmethod
    def of(cls, frames: list[zmq.Frame]) -> "Fragment | None":
        """Returns None if the frames are not a fragment."""
        if len(frames) != 2 or len(frames[0]) != _HEADER.size:
            return None
        mark, offset, total = _HEADER.unpack(frames[0].buffer)
        return cls(offset, total, frames[1].buffer) if mark == _MARK else None


def cut(encoded: bytes) -> Iterator[list[Any]]:
    """Yields the frames of each ZeroMQ message that carries this message. A small one stays whole."""
    if (total := len(encoded)) <= _MIN_FRAGMENT_BYTES:
        yield [encoded]
        return
    size, view = max(_MIN_FRAGMENT_BYTES, -(-total // _MAX_FRAGMENTS)), memoryview(encoded)
    for offset in range(0, total, size):
        yield [_HEADER.pack(_MARK, offset, total), view[offset : offset + size]]


class Reassembly:
    """Joins the fragments of one message of `total` bytes. It takes memory only as they arrive."""

    def __init__(self, total: int) -> None:
        self._total = total
        self._data = bytearray()

    def continues_with(self, fragment: Fragment) -> bool:
        is_next = (fragment.offset, fragment.total) == (len(self._data), self._total)
        return is_next and fragment.offset + len(fragment.data) <= self._total

    def add(self, fragment: Fragment) -> memoryview | None:
        """Takes the next fragment. If that was the last, it returns the whole message, and keeps none of it."""
        self._data += fragment.data
        if len(self._data) < self._total:
            return None
        whole, self._data = self._data, bytearray()
        return memoryview(whole)
