"""Blocks of KV as bytes, for transfers.

The bytes always hold all KV heads, so workers of any tensor-parallel sizes understand each other. Each rank copies its
own heads to or from memory that the ranks share, on a thread and a stream of its own. A copy uses no collective, since
those must be launched in one order with the steps', and a step can spend most of its time waiting to launch.
"""

from typing import NoReturn

import msgspec
import numpy as np
import torch

from baton.engine.distributed.shard import Shard
from baton.engine.kv_cache.tensors import KVCache
from baton.engine.platform.device import SideStream, download, upload

_HEADS = 3
HOST_SEGMENT_BYTES = 4 << 20
"""Measured: at 2 MiB, what Python does for each segment costs a quarter of the bandwidth."""


class CopyBlocks(msgspec.Struct):
    blocks: list[int]
    writes: bool


class KVStaging:
    """Its methods block, and are for one thread, which may run beside the steps. They take one segment at a time."""

    def __init__(self, cache: KVCache, shard: Shard, max_segment_bytes: int) -> None:
        self._cache = cache
        self._shard = shard
        self._team = tp_group = shard.tp_group
        self._stream = SideStream(cache.device)
        self.block_bytes = cache.block_bytes // shard.shape.num_kv_heads * shard.whole.num_kv_heads
        self.segment_bytes = max_segment_bytes if cache.device.type == "cuda" else HOST_SEGMENT_BYTES
        if tp_group.size > 1:
            self._shared = tp_group.map_shared_memory(max(max_segment_bytes, self.block_bytes))

    def read(self, blocks: list[int], on_device: bool) -> memoryview | torch.Tensor:
        if self._team.size > 1:
            self._copy_on_all_ranks(CopyBlocks(blocks, writes=False))
            shared = self._shared[: len(blocks) * self.block_bytes]
            if not on_device:
                return shared.clone().numpy().data
            with self._stream.running():
                return shared.to(self._cache.device, copy=True)
        with self._stream.running():
            data = self._cache.gather(blocks).flatten()
            return data if on_device else download(data)().numpy().data

    def write(self, blocks: list[int], payload: memoryview | torch.Tensor) -> None:
        if self._team.size > 1:
            with self._stream.running():
                data = torch.frombuffer(payload, dtype=torch.uint8) if isinstance(payload, memoryview) else payload
                self._shared[: len(data)].copy_(data)
            self._copy_on_all_ranks(CopyBlocks(blocks, writes=True))
            return
        with self._stream.running():
            if isinstance(payload, memoryview):
                payload = upload(np.frombuffer(payload, np.uint8), self._cache.device)
            self._cache.scatter(blocks, self._own_heads(payload, blocks))

    def follow(self) -> NoReturn:
        """A follower's copying thread."""
        while True:
            (order,) = self._team.copies.recv(CopyBlocks)
            self._copy_own_heads(order)
            self._team.copies.send(None)

    def _copy_on_all_ranks(self, order: CopyBlocks) -> None:
        self._team.copies.send(order)
        self._copy_own_heads(order)
        self._team.copies.recv(None)

    def _copy_own_heads(self, order: CopyBlocks) -> None:
        """Ranks that keep the same head write the same bytes."""
        shared = self._own_heads(self._shared[: len(order.blocks) * self.block_bytes], order.blocks)
        with self._stream.running():
            if order.writes:
                self._cache.scatter(order.blocks, shared.to(self._cache.device))
            else:
                shared.copy_(download(self._cache.gather(order.blocks))())

    def _own_heads(self, payload: torch.Tensor, blocks: list[int]) -> torch.Tensor:
        cache, heads = self._cache, self._shard.kv_heads(self._team.rank)
        outer, _, inner = cache.block_shape
        data = payload.view(cache.num_layers, len(blocks), outer, -1, inner * cache.dtype.itemsize)
        return data.narrow(_HEADS, heads.start, len(heads))
