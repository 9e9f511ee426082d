"""Carries out a model's orders on one worker: adapters, new weights, and giving memory back.

Weights and memory change only while the worker is empty. It says that it is pausing, and waits until each router has
cleared it, which a router does once none of its requests needs the old weights here. Meanwhile it serves those.
"""

import asyncio
import logging
from collections.abc import Callable
from concurrent.futures import Executor
from contextlib import suppress
from itertools import count
from typing import Any, NoReturn, Protocol, TypeVar

from msgspec import structs

from engine.engine import Engine, Holder
from protocol.jobs import Job
from protocol.orders import FIRST_VERSION, Orders, Serving, Source, changed
from protocol.startup import StartupError, first_line
from protocol.workers import WorkerInfo

log = logging.getLogger(__name__)

T = TypeVar("T")

LOOK_SECONDS = 0.02
RETRY_SECONDS, LONGEST_RETRY_SECONDS = 30.0, 600.0


class Host(Protocol):
    engine: Engine
    compute: Executor

    def is_cleared(self, number: int) -> bool:
        """Whether it has no jobs, and every router has cleared it for that pause."""

    def adapters_in_use(self) -> set[str]: ...


class Upkeep:
    def __init__(self, host: Host, holder: Holder, adapters: dict[str, str], announce: Callable[[], None]) -> None:
        """`adapters` are the paths of those that the worker starts with."""
        assert holder.weights
        self._is_swapping = False
        self._host = host
        self._holder = holder
        self._announce = announce
        self._source, self._version = holder.weights, FIRST_VERSION
        self._checked = ""
        self._pauses = count(1)
        self._news = asyncio.Event()
        self._own_adapters = {name: holder.check_adapter(Source(path)) for name, path in adapters.items()}
        for source in self._own_adapters.values():
            holder.add_adapter(holder.read_adapter(source))
        digests = {name: source.digest for name, source in self._own_adapters.items()}
        self.serving = Serving(host.engine.fingerprint, adapters=digests)

    def _report(self, **changes: Any) -> None:
        if (serving := structs.replace(self.serving, **changes)) != self.serving:
            self.serving = serving
            self._announce()

    def admits(self, job: Job, cleared: int | None) -> bool:
        """`cleared` is what the job's router has cleared it for, or None if that router never does."""
        serving = self.serving
        is_closed = bool(serving.pausing) and (cleared is None or cleared >= serving.pausing)
        has_adapter = not job.adapter or job.adapter in serving.adapters.values()
        fits = has_adapter and job.weights in ("", serving.fingerprint.weights)
        return fits and not (is_closed or self._is_swapping or serving.released)

    def hear(self, orders: Orders) -> None:
        if orders.number > (self.serving.orders.number if self.serving.orders else 0):
            self._report(orders=orders)
            self._news.set()

    async def check(self, source: Source, is_adapter: bool) -> Source:
        checked = await _reading(self._holder.check_adapter if is_adapter else self._holder.check, source)
        self._checked = self._checked if is_adapter else checked.digest
        return checked

    async def run(self, info: WorkerInfo) -> NoReturn:
        wait = RETRY_SECONDS
        while True:
            is_untidy = self.serving.problem or self._holder.adapters.keys() - self.serving.adapters.values()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._news.wait(), wait if is_untidy else None)
            wait = RETRY_SECONDS if self._news.is_set() else min(2 * wait, LONGEST_RETRY_SECONDS)
            self._news.clear()
            assert self.serving.orders
            orders = self.serving.orders.for_any([info])
            problems = await self._follow_adapters(orders)
            try:
                if not await self._follow_weights(orders, info):
                    continue
            except StartupError as error:
                problems.insert(0, str(error))
            if problems and problems[0] != self.serving.problem:
                log.error("the cluster's orders are not carried out: %s", problems[0])
            self._report(done=orders.number, pausing=0, problem=problems[0] if problems else None)

    async def _between_steps(self, work: Callable[..., None], *arguments: object) -> None:
        await asyncio.get_running_loop().run_in_executor(self._host.compute, work, *arguments)

    async def _follow_adapters(self, orders: Orders) -> list[str]:
        holder, digests, problems = self._holder, dict[str, str](), []
        for name, source in (self._own_adapters | orders.adapters).items():
            try:
                if source and source.digest not in holder.adapters:
                    if (adapter := await _reading(holder.read_adapter, source)).digest != source.digest:
                        raise changed(source)
                    await self._between_steps(holder.add_adapter, adapter)
                    log.info("loaded the adapter %r", name)
                digests |= {name: source.digest} if source else {}
            except StartupError as error:
                problems.append(str(error))
        for name in (self._own_adapters.keys() & self.serving.adapters.keys()) - digests.keys():
            log.warning(
                "the adapter %r of --lora-modules has been unloaded; POST /load_lora_adapter brings it back", name
            )
        self._report(adapters=digests)
        for unused in holder.adapters.keys() - digests.values() - self._host.adapters_in_use():
            await self._between_steps(holder.drop_adapter, unused)
        return problems

    async def _follow_weights(self, orders: Orders, info: WorkerInfo) -> bool:
        """False if newer orders came first. Weights that cannot be had do not keep a release of memory waiting."""
        source, version, failure = self._source, self._version, None
        if (wanted := orders.weights) and wanted.is_for(info):
            try:
                is_known = wanted.source.digest in (source.digest, self._checked)
                if not is_known and (await self.check(wanted.source, False)).digest != wanted.source.digest:
                    raise changed(wanted.source)
                source, version = wanted.source, wanted.name
            except StartupError as error:
                failure = error
        if source.digest != self._source.digest or orders.released != self.serving.released:
            self._report(pausing=next(self._pauses))
            while not self._host.is_cleared(self.serving.pausing):
                if self._news.is_set():
                    return False
                await asyncio.sleep(LOOK_SECONDS)
            await self._swap(source, version, orders)
        self._adopt(source, version)
        if failure:
            raise failure
        return True

    async def _swap(self, source: Source, version: str, orders: Orders) -> None:
        self._is_swapping, self._checked = True, ""
        self._host.engine.scheduler.pool.forget()
        hold, has_kv = self._holder.hold, "kv_cache" not in orders.released
        try:
            await self._between_steps(hold, None if "weights" in orders.released else source, has_kv)
            log.info("now on version %r, with %s released", version, " and ".join(orders.released) or "nothing")
            self._report(released=orders.released)
        except StartupError:
            try:
                await self._between_steps(hold, None if "weights" in self.serving.released else self._source, has_kv)
                if "weights" not in self.serving.released:
                    self._report(released=orders.released)
            except StartupError:
                self._report(released=("kv_cache", "weights"))
            raise
        finally:
            self._is_swapping = False

    def _adopt(self, source: Source, version: str) -> None:
        engine, self._source, self._version = self._host.engine, source, version
        engine.fingerprint = structs.replace(
            engine.fingerprint, weights=source.digest, kv_dtype=self._holder.kv_encoding
        )
        self._report(fingerprint=engine.fingerprint, version=version)


async def _reading(read: Callable[[Source], T], source: Source) -> T:
    try:
        return await asyncio.to_thread(read, source)
    except StartupError:
        raise
    except Exception as error:  # files can be wrong in more ways than are foreseen, and must not end the worker
        raise StartupError(f"{source.path} cannot be read ({first_line(error)})") from None
