"""Copies KV blocks between the cache and contiguous bytes, for KV transfer.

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
"""The segment size on a CPU. At 2 MiB, Python's work for each segment was measured to cost a quarter of the bandwidth.
"""


class CopyBlocks(msgspec.Struct):
    blocks: list[int]
    writes: bool


class KVStaging:
    """Reads and writes one segment of blocks at a time. Its methods block, on one thread that may run during steps."""

    def __init__(self, cache: KVCache, shard: Shard, max_segment_bytes: int) -> None:
        self._cache = cache
        self._shard = shard
        self._tp_group = tp_group = shard.tp_group
        self._stream = SideStream(cache.device)
        self.block_bytes = cache.block_bytes // shard.shape.num_kv_heads * shard.whole.num_kv_heads
        self.segment_bytes = max_segment_bytes if cache.device.type == "cuda" else HOST_SEGMENT_BYTES
        if tp_group.size > 1:
            self._shared = tp_group.map_shared_memory(max(max_segment_bytes, self.block_bytes))

    def read(self, blocks: list[int], on_device: bool) -> memoryview | torch.Tensor:
        if self._tp_group.size > 1:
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
        if self._tp_group.size > 1:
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
        """Repeats the leader's copies on a follower rank, forever. It needs a thread of its own."""
        while True:
            (command,) = self._tp_group.copies.recv(CopyBlocks)
            self._copy_own_heads(command)
            self._tp_group.copies.send(None)

    def _copy_on_all_ranks(self, command: CopyBlocks) -> None:
        self._tp_group.copies.send(command)
        self._copy_own_heads(command)
        self._tp_group.copies.recv(None)

    def _copy_own_heads(self, command: CopyBlocks) -> None:
        """Copies this rank's KV heads. Ranks that replicate a head write the same bytes, so they cannot conflict."""
        shared = self._own_heads(self._shared[: len(command.blocks) * self.block_bytes], command.blocks)
        with self._stream.running():
            if command.writes:
                self._cache.scatter(command.blocks, shared.to(self._cache.device))
            else:
                shared.copy_(download(self._cache.gather(command.blocks))())

    def _own_heads(self, payload: torch.Tensor, blocks: list[int]) -> torch.Tensor:
        cache, heads = self._cache, self._shard.kv_heads(self._tp_group.rank)
        outer, _, inner = cache.block_shape
        data = payload.view(cache.num_layers, len(blocks), outer, -1, inner * cache.dtype.itemsize)
        return data.narrow(_HEADS, heads.start, len(heads))
