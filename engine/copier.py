"""Blocks of KV as bytes, for transfers.

The bytes always hold all KV heads: the leader collects them from its ranks, or deals them out. So
workers of any tensor-parallel sizes understand each other.
"""

import numpy as np
import torch

from engine.device import SideStream, download, upload
from engine.engine import MAX_SEGMENT_BYTES
from engine.kv_cache import KvCache
from engine.models.shard import Shard
from engine.team import CopyBlocks

_HEADS = 3
HOST_SEGMENT_BYTES = 4 << 20
"""Measured: at 2 MiB, what Python does for each segment costs a quarter of the bandwidth."""


class Copier:
    """Its methods block, and are for one thread, which may run beside the steps."""

    def __init__(self, cache: KvCache, shard: Shard) -> None:
        self._cache = cache
        self._shard = shard
        self._team = shard.team
        self._stream = SideStream(cache.device)
        self.block_bytes = cache.block_bytes // shard.shape.num_kv_heads * shard.whole.num_kv_heads
        self.segment_bytes = MAX_SEGMENT_BYTES if cache.device.type == "cuda" else HOST_SEGMENT_BYTES

    def read(self, blocks: list[int], on_device: bool) -> memoryview | torch.Tensor:
        with self._stream.running():
            with self._team.ordering(CopyBlocks(blocks, writes=False)):
                data = self._collect(blocks).flatten()
            return data if on_device else download(data)().numpy().data

    def write(self, blocks: list[int], payload: memoryview | torch.Tensor) -> None:
        with self._stream.running():
            if isinstance(payload, memoryview):
                payload = upload(np.frombuffer(payload, np.uint8), self._cache.device)
            with self._team.ordering(CopyBlocks(blocks, writes=True)):
                self._deal(blocks, payload)
        self._team.hear(None)  # until every rank has written, the blocks can be neither used nor given away

    def follow(self, order: CopyBlocks) -> None:
        with self._stream.running():
            if not order.writes:
                self._collect(order.blocks)
                return
            size = len(order.blocks) * self.block_bytes
            self._deal(order.blocks, torch.empty(size, dtype=torch.uint8, device=self._cache.device))
        self._team.tell(None)

    def _collect(self, blocks: list[int]) -> torch.Tensor:
        own, shard = self._cache.gather(blocks), self._shard
        if self._team.size == 1:
            return own
        distinct = {shard.kv_heads(rank): part for rank, part in enumerate(self._team.copies.gather(own))}
        return torch.cat(list(distinct.values()), dim=_HEADS)

    def _deal(self, blocks: list[int], payload: torch.Tensor) -> None:
        cache = self._cache
        if self._team.size > 1:
            self._team.copies.broadcast(payload)
        outer, _, inner = cache.block_shape
        data = payload.view(cache.num_layers, len(blocks), outer, -1, inner * cache.dtype.itemsize)
        heads = self._shard.kv_heads(self._team.rank)
        cache.scatter(blocks, data.narrow(_HEADS, heads.start, len(heads)))
