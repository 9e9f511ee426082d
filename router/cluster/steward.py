"""Changes what a model's workers serve, for the whole cluster: it has them check, records the orders, and waits."""

import asyncio
import logging
import secrets
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from msgspec import structs

from metadata.registry import Registry, RegistryDown
from protocol.messages import Abort, Check, FlushCache, Question
from protocol.orders import MemoryTag, Orders, Source, Version
from router.cluster.fleet import Fleet, ServedModel
from router.cluster.link import Link
from router.errors import ApiError

log = logging.getLogger(__name__)

LOOK_SECONDS = 0.02
RESTORE_SECONDS = 2.0
MOST_ADAPTERS = 256


class Steward:
    def __init__(self, fleet: Fleet, registry: Registry) -> None:
        self._fleet = fleet
        self._registry = registry

    async def update_weights(self, model: ServedModel, source: Source, version: str | None, seconds: float) -> str:
        checked = await self._checked(model, Check(source, is_adapter=False), "model_path", seconds)
        origins = tuple(sorted({link.info.origin for link in model.links}))
        weights = Version(version or checked.digest[:12], checked, origins)
        await self._order(model, lambda orders: structs.replace(orders, weights=weights), seconds)
        if (latest := model.orders.weights) != weights:
            message = f"Another update has overtaken this one, with the version {latest and latest.name!r}."
            raise ApiError(409, message, code="update_overtaken")
        if behind := [link for link in model.links if model.is_outdated(link) and link.serving.problem]:
            raise _failure(behind[0])
        return weights.name

    async def load_adapter(self, model: ServedModel, name: str, source: Source, seconds: float) -> None:
        if any(name == other.name for other in self._fleet.models()):
            raise ApiError(400, f"{name!r} is the name of a model; choose another.", param="lora_name")
        if name not in model.adapters() and len(model.adapters()) >= MOST_ADAPTERS:
            raise ApiError(400, f"A model can have {MOST_ADAPTERS} adapters; unload one.", param="lora_name")
        checked = await self._checked(model, Check(source, is_adapter=True), "lora_path", seconds)
        await self._order(model, lambda orders: _with_adapter(orders, name, checked), seconds)
        if lacking := [link for link in model.links if link.serving.problem and name not in link.serving.adapters]:
            raise _failure(lacking[0])

    async def unload_adapter(self, model: ServedModel, name: str, seconds: float) -> None:
        await self._order(model, lambda orders: _with_adapter(orders, name, None), seconds)

    async def set_memory(self, model: ServedModel, tags: set[MemoryTag], is_released: bool, seconds: float) -> None:
        def change(orders: Orders) -> Orders:
            released = {*orders.released, *tags} if is_released else set(orders.released) - tags
            return structs.replace(orders, released=tuple(sorted(released)))

        await self._order(model, change, seconds)
        for link in model.links:
            if link.serving.problem and link.serving.released != model.orders.released:
                raise _failure(link)

    async def flush_cache(self, model: ServedModel, seconds: float) -> None:
        await self._ask(_able(model), FlushCache(), seconds)

    async def abort(self, request_id: str | None, model: str | None, seconds: float) -> None:
        """Routers do not know each other, so the workers pass it on to all of them, and to this one."""
        links = [link for link in self._fleet.links.values() if link.connected and link.info.origin]
        self._fleet.abort(abort := Abort(secrets.token_hex(8), request_id, model))
        await self._ask(links, abort, seconds)

    async def _ask(self, links: list[Link], question: Question, seconds: float) -> list[tuple[Link, Source | str]]:
        """What each has checked, or its refusal. A worker that is lost meanwhile no longer matters."""
        replies = await asyncio.gather(*(link.ask(question, seconds) for link in links))
        answers = []
        for link, reply in zip(links, replies, strict=True):
            if reply:
                answers.append((link, reply.checked or reply.refusal or ""))
            elif link.connected:
                message = f"Worker {link.info.id} has not answered in {seconds:g} s; try again with a longer timeout."
                raise ApiError(504, message, code="timeout")
        return answers

    async def _checked(self, model: ServedModel, check: Check, param: str, seconds: float) -> Source:
        found: dict[str, Source] = {}
        for link, answer in await self._ask(_able(model), check, seconds):
            if isinstance(answer, str):
                raise ApiError(400, f"Worker {link.info.id} refuses it: {answer}.", param=param, code="invalid_weights")
            found[answer.digest] = answer
        if len(found) > 1:
            message = f"The workers find different files at {check.source.path}; use storage that they all share."
            raise ApiError(400, message, param=param, code="invalid_weights")
        if not found:
            raise _no_workers()
        return found.popitem()[1]

    async def _order(self, model: ServedModel, change: Callable[[Orders], Orders], seconds: float) -> None:
        """Returns once every worker has carried the orders out, or has failed to."""
        _able(model)
        try:
            while True:
                origins = tuple(sorted({*model.orders.origins, *(link.info.origin for link in model.links)}))
                proposed = structs.replace(change(model.orders), number=model.orders.number + 1, origins=origins)
                self._fleet.ordered([stored := await self._registry.propose(proposed)], are_all=False)
                if stored == proposed:
                    break
        except RegistryDown as error:
            raise ApiError(503, f"The change could not be recorded ({error}); try again.", code="no_registry") from None
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not model.links or any(_is_behind(link, proposed) for link in model.links):
                    await asyncio.sleep(LOOK_SECONDS)
                return
        message = f"The change is recorded, and after {seconds:g} s it is still under way; watch /cluster."
        raise ApiError(504, message, code="timeout")

    async def restore_forever(self) -> NoReturn:
        """Writes back the orders that the registry has lost."""
        while True:
            await asyncio.sleep(RESTORE_SECONDS)
            for orders in self._fleet.unrecorded_orders():
                with suppress(RegistryDown):
                    self._fleet.ordered([await self._registry.propose(orders)], are_all=False)


def _with_adapter(orders: Orders, name: str, source: Source | None) -> Orders:
    """Of the names that were unloaded, only the latest are remembered, so that the record stays small."""
    entries = [*((key, value) for key, value in orders.adapters.items() if key != name), (name, source)]
    forgotten = [key for key, value in entries if value is None][:-MOST_ADAPTERS]
    return structs.replace(orders, adapters={key: value for key, value in entries if key not in forgotten})


def _is_behind(link: Link, orders: Orders) -> bool:
    return bool(link.info.origin) and link.serving.done < orders.number and link.state != "stalled"


def _able(model: ServedModel) -> list[Link]:
    if not (links := [link for link in model.links if link.state not in ("draining", "stalled")]):
        raise _no_workers()
    if unable := [link for link in links if not link.info.origin]:
        message = f"Worker {unable[0].info.id} is simulated or runs an older release; replace it first."
        raise ApiError(409, message, code="worker_unable")
    return links


def _no_workers() -> ApiError:
    return ApiError(503, "The model has no workers now; try again shortly.", code="no_workers")


def _failure(link: Link) -> ApiError:
    return ApiError(409, f"Worker {link.info.id} could not do it: {link.serving.problem}.", code="orders_failed")
