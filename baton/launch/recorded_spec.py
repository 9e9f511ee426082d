"""What `baton serve` does about the orders that an earlier run left in the registry."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress

from msgspec import structs

from baton.metadata.registry import Registry, RegistryDown
from baton.protocol.model_spec import ModelSpec
from baton.protocol.workers import WorkerInfo
from baton.runtime.shutdown import while_running

log = logging.getLogger(__name__)

READ_SECONDS = 3.0


class RecordedSpec:
    def __init__(self, registry: Registry, model: str) -> None:
        self._registry = registry
        self._orders = ModelSpec(model)
        self._workers: list[WorkerInfo] = []

    async def resume_memory(self, lease_seconds: float) -> None:
        """Memory that the workers of an earlier run released is nothing to new ones, which have to serve.

        If workers of the model stay listed for longer than dead ones can, this run joins a live cluster. Its trainer
        may need that memory, so it stays released.
        """
        await self._watch(lambda: True, READ_SECONDS)
        if not self._orders.released:
            return
        earlier = {worker.id for worker in self._workers}

        def have_gone() -> bool:
            return earlier.isdisjoint(worker.id for worker in self._workers)

        await self._watch(have_gone, lease_seconds + READ_SECONDS)
        if have_gone():
            try:
                await self._registry.propose(structs.replace(self._orders, number=self._orders.number + 1, released=()))
            except RegistryDown as error:
                log.warning("the memory that an earlier run released stays so (%s)", error)

    async def in_force(self) -> ModelSpec:
        """Those parts of the orders that are for the workers that are listed now."""
        await self._watch(lambda: True, READ_SECONDS)
        spec = self._orders.for_any(self._workers)
        if spec.weights and not any(map(spec.weights.is_for, self._workers)):
            return structs.replace(spec, weights=None)
        return spec

    async def _watch(self, is_done: Callable[[], bool], seconds: float) -> None:
        """Reads the registry until `is_done`, or for that long."""
        done, model = asyncio.Event(), self._orders.model

        def ordered(stored: list[ModelSpec]) -> None:
            self._orders = next((spec for spec in stored if spec.model == model), ModelSpec(model))

        def listed(workers: list[WorkerInfo]) -> None:
            self._workers = [worker for worker in workers if worker.model == model and worker.kind == "model"]
            if is_done():
                done.set()

        with suppress(TimeoutError):
            await while_running(asyncio.wait_for(done.wait(), seconds), self._registry.watch(listed, ordered))
