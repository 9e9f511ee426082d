"""Updates a model's weights, LoRA adapters and released memory across the cluster.

A change is validated by the workers and recorded in the registry as a new `ModelSpec`. The call then waits until the
workers have applied it. On each of them, `baton/worker/reconciler.py` does that.
"""

import asyncio
import logging
import secrets
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from msgspec import structs

from baton.metadata.registry import Registry, RegistryDown
from baton.protocol.messages import Abort, CheckWeights, FlushCache, RpcCall
from baton.protocol.model_spec import MemoryTag, ModelSpec, WeightSource, WeightVersion
from baton.router.cluster.worker_handle import WorkerHandle
from baton.router.cluster.worker_registry import ServedModel, WorkerRegistry
from baton.router.errors import ApiError

log = logging.getLogger(__name__)

POLL_SECONDS = 0.02
RESTORE_SECONDS = 2.0
MAX_ADAPTERS = 256


class ModelController:
    def __init__(self, worker_registry: WorkerRegistry, registry: Registry) -> None:
        self._worker_registry = worker_registry
        self._registry = registry

    async def update_weights(
        self, model: ServedModel, source: WeightSource, version: str | None, seconds: float
    ) -> str:
        checked = await self._validate(model, CheckWeights(source, is_adapter=False), "model_path", seconds)
        origins = tuple(sorted({worker.info.origin for worker in model.workers}))
        weights = WeightVersion(version or checked.digest[:12], checked, origins)
        await self._apply(model, lambda spec: structs.replace(spec, weights=weights), seconds)
        if (latest := model.spec.weights) != weights:
            message = f"Another update has overtaken this one, with the version {latest and latest.name!r}."
            raise ApiError(409, message, code="update_overtaken")
        if behind := [worker for worker in model.workers if model.is_outdated(worker) and worker.status.problem]:
            raise _failure(behind[0])
        return weights.name

    async def load_adapter(self, model: ServedModel, name: str, source: WeightSource, seconds: float) -> None:
        if any(name == other.name for other in self._worker_registry.models()):
            raise ApiError(400, f"{name!r} is the name of a model; choose another.", param="lora_name")
        if name not in model.adapters() and len(model.adapters()) >= MAX_ADAPTERS:
            raise ApiError(400, f"A model can have {MAX_ADAPTERS} adapters; unload one.", param="lora_name")
        checked = await self._validate(model, CheckWeights(source, is_adapter=True), "lora_path", seconds)
        await self._apply(model, lambda spec: _with_adapter(spec, name, checked), seconds)
        if lacking := [
            worker for worker in model.workers if worker.status.problem and name not in worker.status.adapters
        ]:
            raise _failure(lacking[0])

    async def unload_adapter(self, model: ServedModel, name: str, seconds: float) -> None:
        await self._apply(model, lambda spec: _with_adapter(spec, name, None), seconds)

    async def set_memory(self, model: ServedModel, tags: set[MemoryTag], is_released: bool, seconds: float) -> None:
        def change(spec: ModelSpec) -> ModelSpec:
            released = {*spec.released, *tags} if is_released else set(spec.released) - tags
            return structs.replace(spec, released=tuple(sorted(released)))

        await self._apply(model, change, seconds)
        for worker in model.workers:
            if worker.status.problem and worker.status.released != model.spec.released:
                raise _failure(worker)

    async def flush_cache(self, model: ServedModel, seconds: float) -> None:
        await self._call_all(_updatable_workers(model), FlushCache(), seconds)

    async def abort(self, request_id: str | None, model: str | None, seconds: float) -> None:
        """Aborts requests on every router. Routers do not know each other, so the workers relay the message."""
        workers = [
            worker
            for worker in self._worker_registry.workers.values()
            if worker.connected and worker.info.kind != "media"
        ]
        self._worker_registry.abort(abort := Abort(secrets.token_hex(8), request_id, model))
        await self._call_all(workers, abort, seconds)

    async def _call_all(
        self, workers: list[WorkerHandle], rpc: RpcCall, seconds: float
    ) -> list[tuple[WorkerHandle, WeightSource | str]]:
        """Returns the source that each worker has validated, or its refusal. Workers that are lost are left out."""
        replies = await asyncio.gather(*(worker.call(rpc, seconds) for worker in workers))
        answers = []
        for worker, reply in zip(workers, replies, strict=True):
            if reply:
                answers.append((worker, reply.checked or reply.refusal or ""))
            elif worker.connected:
                message = f"Worker {worker.info.id} has not answered in {seconds:g} s; try again with a longer timeout."
                raise ApiError(504, message, code="timeout")
        return answers

    async def _validate(self, model: ServedModel, check: CheckWeights, param: str, seconds: float) -> WeightSource:
        found: dict[str, WeightSource] = {}
        for worker, answer in await self._call_all(_updatable_workers(model), check, seconds):
            if isinstance(answer, str):
                raise ApiError(
                    400, f"Worker {worker.info.id} refuses it: {answer}.", param=param, code="invalid_weights"
                )
            found[answer.digest] = answer
        if len(found) > 1:
            message = f"The workers find different files at {check.source.path}; use storage that they all share."
            raise ApiError(400, message, param=param, code="invalid_weights")
        if not found:
            raise _no_workers()
        return found.popitem()[1]

    async def _apply(self, model: ServedModel, change: Callable[[ModelSpec], ModelSpec], seconds: float) -> None:
        """Records a changed spec, and returns once every worker has applied it or has failed to."""
        _updatable_workers(model)
        try:
            while True:
                origins = tuple(sorted({*model.spec.origins, *(worker.info.origin for worker in model.workers)}))
                proposed = structs.replace(change(model.spec), number=model.spec.number + 1, origins=origins)
                self._worker_registry.specs_stored([stored := await self._registry.propose(proposed)], are_all=False)
                if stored == proposed:
                    break
        except RegistryDown as error:
            raise ApiError(503, f"The change could not be recorded ({error}); try again.", code="no_registry") from None
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not model.workers or any(_is_behind(worker, proposed) for worker in model.workers):
                    await asyncio.sleep(POLL_SECONDS)
                return
        message = f"The change is recorded, and after {seconds:g} s it is still under way; watch /cluster."
        raise ApiError(504, message, code="timeout")

    async def restore_forever(self) -> NoReturn:
        """Writes back the model specs that the registry has lost."""
        while True:
            await asyncio.sleep(RESTORE_SECONDS)
            for spec in self._worker_registry.unrecorded_specs():
                with suppress(RegistryDown):
                    self._worker_registry.specs_stored([await self._registry.propose(spec)], are_all=False)


def _with_adapter(spec: ModelSpec, name: str, source: WeightSource | None) -> ModelSpec:
    """Loads or unloads an adapter in a spec. Only the latest unloaded names are kept, so the record stays small."""
    entries = [*((key, value) for key, value in spec.adapters.items() if key != name), (name, source)]
    forgotten = [key for key, value in entries if value is None][:-MAX_ADAPTERS]
    return structs.replace(spec, adapters={key: value for key, value in entries if key not in forgotten})


def _is_behind(worker: WorkerHandle, spec: ModelSpec) -> bool:
    return worker.info.kind == "model" and worker.status.done < spec.number and worker.state != "stalled"


def _updatable_workers(model: ServedModel) -> list[WorkerHandle]:
    """Returns the workers that take part in a change, or raises if there are none or one is simulated."""
    if not (workers := [worker for worker in model.workers if worker.state not in ("draining", "stalled")]):
        raise _no_workers()
    if simulated := [worker for worker in workers if worker.info.kind == "simulated"]:
        message = f"Worker {simulated[0].info.id} is simulated, so it has no weights to change; replace it first."
        raise ApiError(409, message, code="worker_unable")
    return workers


def _no_workers() -> ApiError:
    return ApiError(503, "The model has no workers now; try again shortly.", code="no_workers")


def _failure(worker: WorkerHandle) -> ApiError:
    return ApiError(409, f"Worker {worker.info.id} could not do it: {worker.status.problem}.", code="orders_failed")
