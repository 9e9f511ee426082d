"""The pool of KV blocks, with automatic prefix caching.

Blocks are reference-counted. A full block is found by its hash, and stays cached after it is freed, until it is reused.
The free list is therefore also the prefix cache's LRU order.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterable


class BlockPool:
    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        self._references = [0] * num_blocks
        self._free = OrderedDict.fromkeys(range(num_blocks))
        self._block_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}
        self.on_cache_change: Callable[[bytes, bool], None] = lambda _hash, _is_cached: None

    @property
    def cached_hashes(self) -> Iterable[bytes]:
        return self._block_of.keys()

    @property
    def num_free(self) -> int:
        return len(self._free)

    @property
    def num_held(self) -> int:
        return self.num_blocks - len(self._free)

    def find_prefix(self, hashes: Iterable[bytes]) -> list[int]:
        """Returns the cached blocks of the longest prefix of these hashes."""
        blocks = []
        for block_hash in hashes:
            if (block := self._block_of.get(block_hash)) is None:
                break
            blocks.append(block)
        return blocks

    def take(self, cached: list[int], num_new: int) -> list[int] | None:
        """Takes a reference to the `cached` blocks and to `num_new` empty ones, or returns None if they do not fit."""
        if num_new + sum(block in self._free for block in cached) > len(self._free):
            return None
        for block in cached:
            self._free.pop(block, None)
        blocks = cached + [self._evict() for _ in range(num_new)]
        for block in blocks:
            self._references[block] += 1
        return blocks

    def _evict(self) -> int:
        block, _ = self._free.popitem(last=False)
        self.uncache_block(block)
        return block

    def uncache_block(self, block: int) -> None:
        """Takes a block out of the prefix cache, if it is there."""
        if (block_hash := self._hash_of.pop(block, None)) is not None:
            del self._block_of[block_hash]
            self.on_cache_change(block_hash, False)

    def cache_block(self, block: int, block_hash: bytes) -> None:
        """Adds a block to the prefix cache. It must be full, and must not change afterwards."""
        if block_hash not in self._block_of:
            self._block_of[block_hash] = block
            self._hash_of[block] = block_hash
            self.on_cache_change(block_hash, True)

    def reset_prefix_cache(self) -> None:
        """Empties the prefix cache. Sequences keep the blocks that they hold."""
        for block_hash in self._block_of:
            self.on_cache_change(block_hash, False)
        self._block_of.clear()
        self._hash_of.clear()

    def release(self, blocks: list[int]) -> bool:
        """Drops a reference to each block, and returns whether any block became free."""
        num_free = len(self._free)
        # A sequence's last blocks are evicted first, because a block is useless without those before it.
        for block in reversed(blocks):
            self._references[block] -= 1
            if self._references[block] == 0:
                self._free[block] = None
                self._free.move_to_end(block, last=block in self._hash_of)
        return len(self._free) > num_free
