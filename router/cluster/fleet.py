"""The workers that a router is connected to, and the models that they serve."""

import asyncio
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from metadata.registry import Registry
from protocol.workers import PROTOCOL_VERSION, TextAssets, WorkerInfo
from router.cluster.link import Link
from router.errors import ApiError
from router.text.model_text import ModelText

log = logging.getLogger(__name__)

RECONNECT_SECONDS = 0.5


@dataclass(eq=False)
class ServedModel:
    """The workers that announce one name with one tokenizer."""

    name: str
    links: list[Link] = field(default_factory=list)
    text: ModelText | None = None
    max_model_len: int = 0
    created: int = field(default_factory=lambda: int(time.time()))
    last_served: float = 0.0

    @property
    def decoders(self) -> list[Link]:
        return [link for link in self.links if link.info.role == "decode"]


class Fleet:
    def __init__(self, recovery_timeout: float, changed: Callable[[], None]) -> None:
        self.links: dict[str, Link] = {}
        self._recovery_timeout = recovery_timeout
        self._changed = changed
        self._listed: dict[str, WorkerInfo] = {}
        self._models: dict[tuple[str, str], ServedModel] = {}

    async def follow(self, registry: Registry) -> None:
        async for workers in registry.watch():
            before, self._listed = self._listed, {info.id: info for info in workers}
            for info in workers:
                if info.id in before:
                    continue
                if info.protocol == PROTOCOL_VERSION:
                    self._connect(info.id)
                else:
                    log.error(
                        "not using worker %s: it speaks protocol version %d, and this router speaks %d",
                        *(info.id, info.protocol, PROTOCOL_VERSION),
                    )

    def _connect(self, worker_id: str) -> None:
        if worker_id in self._listed and worker_id not in self.links:
            self.links[worker_id] = Link(self._listed[worker_id], self._reported, self._got_text, self._lost)

    def _model_of(self, link: Link) -> ServedModel:
        key = link.info.model, link.info.fingerprint.tokenizer
        if key not in self._models:
            self._models[key] = ServedModel(link.info.model)
        return self._models[key]

    def _reported(self, link: Link) -> None:
        model = self._model_of(link)
        if link not in model.links:
            self._warn_of_differences(link.info)
            model.links.append(link)
            self._recount(model)
            if model.text is None:
                link.fetch_text()
        self._changed()

    def _warn_of_differences(self, info: WorkerInfo) -> None:
        for link in self.links.values():
            other = link.info
            could_pair = link.ready and other.model == info.model and other.role != info.role
            if could_pair and (differences := info.fingerprint.differences(other.fingerprint)):
                log.warning(
                    "%s worker %s and %s worker %s will never be paired: they differ in %s",
                    *(info.role, info.id, other.role, other.id, ", ".join(differences)),
                )

    def _got_text(self, link: Link, assets: TextAssets) -> None:
        model = self._model_of(link)
        if model.text is None:
            model.text = ModelText(assets)
            self._changed()

    def _lost(self, link: Link) -> None:
        del self.links[link.info.id]
        model = self._model_of(link)
        if link in model.links:
            log.info("lost %s worker %s", link.info.role, link.info.id)
            self._recount(model)
            model.links.remove(link)
            self._recount(model)
        asyncio.get_running_loop().call_later(RECONNECT_SECONDS, self._connect, link.info.id)
        self._changed()

    def _recount(self, model: ServedModel) -> None:
        if model.decoders:
            model.max_model_len = max(link.info.max_model_len for link in model.decoders)
            model.last_served = time.monotonic()

    def models(self) -> list[ServedModel]:
        """One for each name. A model that has just lost its last decode worker stays, and its requests wait."""
        cutoff = time.monotonic() - self._recovery_timeout
        self._models = {key: m for key, m in self._models.items() if m.links or m.last_served > cutoff}
        known = [m for m in self._models.values() if m.text and m.max_model_len]
        usable = [m for m in known if m.decoders or m.last_served > cutoff]
        return list({m.name: m for m in sorted(usable, key=lambda m: len(m.decoders))}.values())

    def find(self, name: str | None) -> ServedModel:
        models = {model.name: model for model in self.models()}
        if not models:
            raise ApiError(503, "No worker is ready yet; try again shortly.", code="no_workers")
        if name in models:
            return models[name]
        if not name and len(models) == 1:
            return next(iter(models.values()))
        choices = ", ".join(map(repr, models))
        if not name:
            raise ApiError(400, f"Set model to one of {choices}.", param="model")
        raise ApiError(404, f"No model is named {name[:200]!r}; use {choices}.", param="model", code="model_not_found")
