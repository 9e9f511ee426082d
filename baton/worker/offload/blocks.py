"""Copies blocks between the pool and bytes of their own, which is how the tiers keep them. The methods block."""

from collections.abc import Iterable, Iterator
from typing import TypeVar

import numpy as np

from baton.engine.engine import KVBlockIO
from baton.engine.kv_cache.specs import KVCacheSpec

K = TypeVar("K", bound=tuple[int, bytes])


class SingleBlocks:
    """A block has all KV heads, whatever the tensor-parallel size. A snapshot has all layers of the recurrent state."""

    def __init__(self, staging: KVBlockIO, spec: KVCacheSpec) -> None:
        self._staging = staging
        self._layers = [len(group.layers) for group in spec.groups]
        self._state_layers = spec.state.num_layers if spec.state else 0
        self.sizes = list(staging.group_bytes)
        """The bytes of a block of each group."""
        if spec.state:
            self.sizes[-1] *= self._state_layers

    def segments(self, keys: Iterable[K]) -> Iterator[list[K]]:
        """Groups blocks, roughly in their order, into those that one copy takes."""
        begun: dict[int, list[K]] = {}
        for key in keys:
            (segment := begun.setdefault(key[0], [])).append(key)
            if (len(segment) + 1) * self.sizes[key[0]] > self._staging.segment_bytes:
                yield begun.pop(key[0])
        yield from begun.values()

    def read(self, group: int, blocks: list[int]) -> list[bytes]:
        if group == len(self._layers):
            return [b"".join(self._read(group, [layer]) for layer in self._state(slot)) for slot in blocks]
        together = np.frombuffer(self._read(group, blocks), np.uint8).reshape(self._layers[group], len(blocks), -1)
        return [b"".join(together[:, index]) for index in range(len(blocks))]

    def write(self, group: int, blocks: list[int], data: list[bytes]) -> None:
        if group == len(self._layers):
            for slot, each in zip(blocks, data, strict=True):
                layers = np.frombuffer(each, np.uint8).reshape(self._state_layers, -1)
                for layer, values in zip(self._state(slot), layers, strict=True):
                    self._staging.write([layer], values.copy().data, group)
            return
        together = np.stack([np.frombuffer(each, np.uint8).reshape(self._layers[group], -1) for each in data], 1)
        self._staging.write(blocks, together.ravel().data, group)

    def _read(self, group: int, blocks: list[int]) -> memoryview:
        data = self._staging.read(blocks, False, group)
        assert isinstance(data, memoryview)
        return data

    def _state(self, slot: int) -> range:
        return range(slot * self._state_layers, (slot + 1) * self._state_layers)
