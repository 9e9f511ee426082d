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

from baton.engine.engine import Engine
from baton.protocol.jobs import Job
from baton.protocol.model_spec import FIRST_VERSION, ModelSpec, ModelStatus, WeightSource, source_changed
from baton.protocol.workers import WorkerInfo
from baton.runtime.startup import StartupError, first_line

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


class ModelReconciler:
    def __init__(self, host: Host, adapters: dict[str, str], announce: Callable[[], None]) -> None:
        """`adapters` are the paths of those that the worker starts with."""
        executor = host.engine.executor
        assert executor and executor.weights
        self._is_swapping = False
        self._host = host
        self._executor = executor
        self._announce = announce
        self._source, self._version = executor.weights, FIRST_VERSION
        self._checked = ""
        self._pauses = count(1)
        self._news = asyncio.Event()
        self._own_adapters = {name: executor.lora.check(WeightSource(path)) for name, path in adapters.items()}
        for source in self._own_adapters.values():
            executor.lora.add(executor.lora.read(source))
        digests = {name: source.digest for name, source in self._own_adapters.items()}
        self.status = ModelStatus(host.engine.fingerprint, adapters=digests)

    def _report(self, **changes: Any) -> None:
        if (status := structs.replace(self.status, **changes)) != self.status:
            self.status = status
            self._announce()

    def admits(self, job: Job, cleared: int) -> bool:
        """`cleared` is what the job's router has cleared it for."""
        status = self.status
        is_closed = bool(status.pausing) and cleared >= status.pausing
        has_adapter = not job.adapter or job.adapter in status.adapters.values()
        fits = has_adapter and job.weights in ("", status.fingerprint.weights)
        return fits and not (is_closed or self._is_swapping or status.released)

    def hear(self, spec: ModelSpec) -> None:
        if spec.number > (self.status.spec.number if self.status.spec else 0):
            self._report(spec=spec)
            self._news.set()

    async def check(self, source: WeightSource, is_adapter: bool) -> WeightSource:
        checked = await _reading(
            self._executor.lora.check if is_adapter else self._executor.loader.check_update, source
        )
        self._checked = self._checked if is_adapter else checked.digest
        return checked

    async def run(self, info: WorkerInfo) -> NoReturn:
        wait = RETRY_SECONDS
        while True:
            is_untidy = self.status.problem or self._executor.lora.adapters.keys() - self.status.adapters.values()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._news.wait(), wait if is_untidy else None)
            wait = RETRY_SECONDS if self._news.is_set() else min(2 * wait, LONGEST_RETRY_SECONDS)
            self._news.clear()
            assert self.status.spec
            spec = self.status.spec.for_any([info])
            problems = await self._follow_adapters(spec)
            try:
                if not await self._follow_weights(spec, info):
                    continue
            except StartupError as error:
                problems.insert(0, str(error))
            if problems and problems[0] != self.status.problem:
                log.error("the cluster's orders are not carried out: %s", problems[0])
            self._report(done=spec.number, pausing=0, problem=problems[0] if problems else None)

    async def _between_steps(self, work: Callable[..., None], *arguments: object) -> None:
        await asyncio.get_running_loop().run_in_executor(self._host.compute, work, *arguments)

    async def _follow_adapters(self, spec: ModelSpec) -> list[str]:
        executor, digests, problems = self._executor, dict[str, str](), []
        for name, source in (self._own_adapters | spec.adapters).items():
            try:
                if source and source.digest not in executor.lora.adapters:
                    if (adapter := await _reading(executor.lora.read, source)).digest != source.digest:
                        raise source_changed(source)
                    await self._between_steps(executor.lora.add, adapter)
                    log.info("loaded the adapter %r", name)
                digests |= {name: source.digest} if source else {}
            except StartupError as error:
                problems.append(str(error))
        for name in (self._own_adapters.keys() & self.status.adapters.keys()) - digests.keys():
            log.warning(
                "the adapter %r of --lora-modules has been unloaded; POST /load_lora_adapter brings it back", name
            )
        self._report(adapters=digests)
        for unused in executor.lora.adapters.keys() - digests.values() - self._host.adapters_in_use():
            await self._between_steps(executor.lora.remove, unused)
        return problems

    async def _follow_weights(self, spec: ModelSpec, info: WorkerInfo) -> bool:
        """False if newer orders came first. Weights that cannot be had do not keep a release of memory waiting."""
        source, version, failure = self._source, self._version, None
        if (wanted := spec.weights) and wanted.is_for(info):
            try:
                is_known = wanted.source.digest in (source.digest, self._checked)
                if not is_known and (await self.check(wanted.source, False)).digest != wanted.source.digest:
                    raise source_changed(wanted.source)
                source, version = wanted.source, wanted.name
            except StartupError as error:
                failure = error
        if source.digest != self._source.digest or spec.released != self.status.released:
            self._report(pausing=next(self._pauses))
            while not self._host.is_cleared(self.status.pausing):
                if self._news.is_set():
                    return False
                await asyncio.sleep(LOOK_SECONDS)
            await self._swap(source, version, spec)
        self._adopt(source, version)
        if failure:
            raise failure
        return True

    async def _swap(self, source: WeightSource, version: str, spec: ModelSpec) -> None:
        self._is_swapping, self._checked = True, ""
        self._host.engine.scheduler.pool.forget()
        hold, has_kv = self._executor.set_weights, "kv_cache" not in spec.released
        try:
            await self._between_steps(hold, None if "weights" in spec.released else source, has_kv)
            log.info("now on version %r, with %s released", version, " and ".join(spec.released) or "nothing")
            self._report(released=spec.released)
        except StartupError:
            try:
                await self._between_steps(hold, None if "weights" in self.status.released else self._source, has_kv)
                if "weights" not in self.status.released:
                    self._report(released=spec.released)
            except StartupError:
                self._report(released=("kv_cache", "weights"))
            raise
        finally:
            self._is_swapping = False

    def _adopt(self, source: WeightSource, version: str) -> None:
        engine, self._source, self._version = self._host.engine, source, version
        engine.fingerprint = structs.replace(
            engine.fingerprint, weights=source.digest, kv_dtype=self._executor.cache.encoding
        )
        self._report(fingerprint=engine.fingerprint, version=version)


async def _reading(read: Callable[[WeightSource], T], source: WeightSource) -> T:
    try:
        return await asyncio.to_thread(read, source)
    except StartupError:
        raise
    except Exception as error:  # files can be wrong in more ways than are foreseen, and must not end the worker
        raise StartupError(f"{source.path} cannot be read ({first_line(error)})") from None
