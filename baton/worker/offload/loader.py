"""Loads a job's prefix from the tiers into the prefix cache, while other jobs go on stepping.

The job is admitted afterwards, and finds its prefix as any job would. So a load that fails or stops early needs no
handling: the rest is computed.
"""

import asyncio
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from baton.engine.core.kv_cache_manager import BlockKey
from baton.engine.core.sequence import Sequence
from baton.protocol.jobs import LoadedTokens
from baton.protocol.workers import Tier
from baton.worker.component import WorkerContext
from baton.worker.offload.tiers import Tiers
from baton.worker.time_per_token import TimePerToken

MAX_SECONDS = 4.0
"""No more is read after this long, since the job's router waits only so long for an answer to its offer."""
RETRY_SECONDS = 30.0
"""A tier that was too slow is tried again after this long."""


class KVLoader:
    def __init__(self, context: WorkerContext, tiers: Tiers, compute_time: TimePerToken) -> None:
        self._tiers = tiers
        self._copier = context.copier
        self._scheduler = context.engine.scheduler
        self._totals = context.totals
        self._compute_time = compute_time
        self._time_per_byte: dict[Tier, TimePerToken] = {"host": TimePerToken(), "disk": TimePerToken()}
        self._last_tried = 0.0
        self._in_flight: dict[BlockKey, asyncio.Event] = {}

    def _is_in_memory(self, key: BlockKey) -> bool:
        return key in self._tiers.host.blocks or self._tiers.kv.is_cached(key)

    def _cached_blocks(self, sequence: Sequence) -> int:
        return self._tiers.prefixes.longest(sequence, self._tiers.kv.is_cached)

    def may_have_more(self, sequence: Sequence) -> bool:
        """Whether a tier may have a longer prefix of the sequence than the pool has."""
        tiers = self._tiers
        if sequence.scores_prompt or not sequence.is_cacheable:
            return False
        cached = self._cached_blocks(sequence)
        if tiers.disk and tiers.disk.can_read:
            return cached < tiers.prefixes.cacheable_blocks(sequence)
        return tiers.prefixes.longest(sequence, self._is_in_memory, cached) > cached

    async def load(self, sequence: Sequence, is_wanted: Callable[[], bool]) -> LoadedTokens:
        tiers, deadline = self._tiers, time.monotonic() + MAX_SECONDS
        end = await self._longest(sequence)
        keys = tiers.prefixes.to_start_after(sequence, end)
        with suppress(TimeoutError):  # Jobs that arrive together often share a prefix.
            async with asyncio.timeout(max(0.0, deadline - time.monotonic())):
                while other := next(filter(None, map(self._in_flight.get, keys)), None):
                    await other.wait()
        before, loaded = self._cached_blocks(sequence), Counter[Tier]()
        if end <= before or not (is_wanted() and self._beats_computing(keys, end - before)):
            return LoadedTokens()
        done, self._last_tried = asyncio.Event(), time.monotonic()
        with tiers.prefixes.room_for(keys) as empty:
            self._in_flight |= dict.fromkeys(empty, done)
            for segment in tiers.blocks.segments(empty):
                may_go_on = is_wanted() and time.monotonic() < deadline and self._leaves_room_to_grow()
                if not (may_go_on and await self._fill(segment, empty, loaded, is_wanted)):
                    break
        for key in empty:
            self._in_flight.pop(key, None)
        done.set()
        return self._count(max(0, self._cached_blocks(sequence) - before) * tiers.kv.block_size, loaded)

    def _leaves_room_to_grow(self) -> bool:
        """The scheduler cannot take a load's blocks back, so the load must end before a stream lacks its next one."""
        kv = self._tiers.kv
        return kv.pool.num_free >= len(self._scheduler.running) * len(kv.table_limits)

    async def _longest(self, sequence: Sequence) -> int:
        prefixes, disk = self._tiers.prefixes, self._tiers.disk
        in_memory, end = prefixes.longest(sequence, self._is_in_memory), prefixes.cacheable_blocks(sequence)

        def search(is_on_disk: Callable[[BlockKey], bool]) -> int:
            """It reads the pool's index from another thread. That is safe, since the result is only a hint."""
            return prefixes.longest(sequence, lambda key: self._is_in_memory(key) or is_on_disk(key), in_memory, end)

        if disk is None or in_memory == end:
            return in_memory
        sequence.hashes.complete()  # The search may be given up on, and must then not change what the job uses.
        return await disk.search(search, otherwise=in_memory)

    def _beats_computing(self, keys: list[BlockKey], num_blocks: int) -> bool:
        tiers, per_token = self._tiers, self._compute_time.seconds_per_token
        if per_token is None or time.monotonic() - self._last_tried > RETRY_SECONDS:
            return True
        host, disk = (self._time_per_byte[tier].seconds_per_token or 0.0 for tier in ("host", "disk"))
        missing = (key for key in keys if not tiers.kv.is_cached(key))
        seconds = sum(tiers.blocks.sizes[key.group] * (host if key in tiers.host.blocks else disk) for key in missing)
        return seconds < per_token * num_blocks * tiers.kv.block_size

    async def _fill(
        self, keys: list[BlockKey], empty: dict[BlockKey, int], loaded: Counter[Tier], is_wanted: Callable[[], bool]
    ) -> bool:
        """Loads the blocks of one segment into the prefix cache, and returns whether all were there."""
        tiers, group, began = self._tiers, keys[0].group, time.monotonic()
        found = {key: data for key in keys if (data := tiers.host.blocks.get(key))}
        sizes, size = Counter[Tier](), tiers.blocks.sizes[group]
        sizes["host"] = len(found) * size
        if tiers.disk and (rest := [key for key in keys if key not in found]):
            read = {key: data for key, data in zip(rest, await tiers.disk.read(rest, size), strict=True) if data}
            found, sizes["disk"] = found | read, len(read) * size
        if found:
            blocks = [empty[key] for key in found]
            await self._copier.run_unpinned(partial(tiers.blocks.write, group, blocks, list(found.values())))
            if not is_wanted():  # The caches may have been flushed meanwhile.
                return False
            for key in found:
                pool, block_hash = tiers.kv.pool_of(key)
                pool.cache_block(empty[key], block_hash)
            self._time_per_byte["disk" if sizes["disk"] else "host"].observe(sizes.total(), time.monotonic() - began)
        loaded.update(sizes)
        return len(found) == len(keys)

    def _count(self, num_tokens: int, loaded: Counter[Tier]) -> LoadedTokens:
        """Shares the tokens that were gained among the tiers, by their bytes."""
        if not loaded.total():
            return LoadedTokens()
        from_disk = num_tokens * loaded["disk"] // loaded.total()
        self._totals.kv_host_tokens_loaded += num_tokens - from_disk
        self._totals.kv_disk_tokens_loaded += from_disk
        return LoadedTokens(num_tokens - from_disk, from_disk)
