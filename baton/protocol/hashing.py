"""Chained block hashes: equal hashes mean equal weights, adapter, salt, tokens and images from the very start."""

from array import array
from collections.abc import Iterable
from hashlib import sha256

import msgspec

from baton.protocol.jobs import MultiModalItem
from baton.protocol.workers import Fingerprint


def root_hash(fingerprint: Fingerprint, cache_salt: str, adapter: str = "") -> bytes:
    """The parent of a sequence's first block."""
    return _digest(msgspec.msgpack.encode((fingerprint, cache_salt, adapter) if adapter else (fingerprint, cache_salt)))


def short_hash(block_hash: bytes) -> int:
    """How routers know a cached block. A collision here can only misplace a job."""
    return int.from_bytes(block_hash[:8])


class BlockHashes:
    """The hashes of one growing list of tokens, each computed once."""

    def __init__(
        self, root: bytes, tokens: list[int], block_size: int, mm_items: Iterable[MultiModalItem] = ()
    ) -> None:
        self._chain = [root]
        self._marks: dict[int, bytes] = {}
        for mm_item in mm_items:  # all have the same tokens, so their content joins the block in which each starts
            block, offset = divmod(mm_item.start, block_size)
            self._marks[block] = self._marks.get(block, b"") + f"{offset} {mm_item.digest};".encode()
        self._tokens = tokens
        self._block_size = block_size
        self._short: dict[int, int] = {}

    def short(self, block: int) -> int:
        """A router asks for the same few again and again, for each worker and for as long as a job waits."""
        if (known := self._short.get(block)) is None:
            known = self._short[block] = short_hash(self[block])
        return known

    def __getitem__(self, block: int) -> bytes:
        """The hash of a block that is full."""
        while len(self._chain) <= block + 1:
            start = (len(self._chain) - 1) * self._block_size
            tokens = array("I", self._tokens[start : start + self._block_size])
            self._chain.append(
                _digest(self._chain[-1] + tokens.tobytes() + self._marks.get(start // self._block_size, b""))
            )
        return self._chain[block + 1]


def _digest(data: bytes) -> bytes:
    # Users choose the tokens, so a collision must be out of their reach.
    return sha256(data).digest()[:16]
