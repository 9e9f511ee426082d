"""The tier in host memory."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)


class HostTier(Generic[K]):
    """Keeps the blocks that were used last. They are immutable, so a copy may go on reading one that is dropped."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self.num_bytes = 0
        self.blocks: OrderedDict[K, bytes] = OrderedDict()
        self.on_change: Callable[[K, bool], None] = lambda _key, _is_kept: None

    def put(self, key: K, data: bytes) -> None:
        if key in self.blocks or len(data) > self.max_bytes:
            return
        while self.num_bytes + len(data) > self.max_bytes:
            self.discard([next(iter(self.blocks))])
        self.blocks[key] = data
        self.num_bytes += len(data)
        self.on_change(key, True)

    def touch(self, prefix: list[K]) -> None:
        """Marks a prefix as used. Its end will be dropped first, since a block is useless without those before it."""
        for key in reversed(prefix):
            if key in self.blocks:
                self.blocks.move_to_end(key)

    def discard(self, keys: Iterable[K]) -> None:
        for key in list(keys):
            if (data := self.blocks.pop(key, None)) is not None:
                self.num_bytes -= len(data)
                self.on_change(key, False)
