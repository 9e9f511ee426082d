"""The workers that a router is connected to, and the models that they serve.

The registry only introduces workers. A session outlives its worker's entry, so serving goes on
whatever happens to the registry.
"""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

from protocol.channel import Guard
from protocol.messages import Abort, Question, Reply
from protocol.orders import Orders
from protocol.workers import ROLES, SIMULATED, MediaRole, TextAssets, WorkerInfo
from router.cluster.link import Link
from router.errors import ApiError
from router.text.model_text import ModelText

log = logging.getLogger(__name__)

T = TypeVar("T")

TICK_SECONDS = 0.1
RECONNECT_SECONDS = 0.5
REPLY_SECONDS = 2.0
SETTLING_SECONDS = 10.0
SERVING_ROLES: tuple[MediaRole, ...] = ("transcribe", "speak", "image", "video")
"""The media roles whose models a request names."""


@dataclass(eq=False)
class ServedModel:
    """The workers that announce one name with one tokenizer."""

    name: str
    links: list[Link] = field(default_factory=list)
    is_simulated: bool = False
    encoders: list[Link] = field(default_factory=list)
    being_seen: set[object] = field(default_factory=set)
    """The jobs with pictures that workers have, and that have no token yet."""
    text: ModelText | None = None
    max_model_len: int = 0
    created: int = field(default_factory=lambda: int(time.time()))
    last_served: float = float("-inf")
    recorded: Orders = field(default_factory=lambda: Orders(""))
    orders: Orders = field(default_factory=lambda: Orders(""))
    """Those, if they are for these workers."""

    @property
    def decoders(self) -> list[Link]:
        return [link for link in self.links if link.info.role == "decode" and link.state == "ready"]

    def is_outdated(self, link: Link) -> bool:
        wanted, serving = self.orders.weights, link.serving
        if wanted is None or not wanted.is_for(link.info):
            return False
        return (serving.version, serving.fingerprint.weights) != (wanted.name, wanted.source.digest)

    def _has_failed(self, link: Link) -> bool:
        """Whether it has tried to take the recorded weights, and is left with others or with none."""
        serving = link.serving
        has_tried = bool(serving.problem) and serving.done >= self.orders.number
        return has_tried and (bool(serving.released) or self.is_outdated(link))

    @property
    def lacks_weights(self) -> bool:
        """Whether it has decode workers that should be serving, and none of them could load the recorded weights."""
        if not self.orders.number or self.orders.released:
            return False
        return bool(decoders := self.decoders) and all(map(self._has_failed, decoders))

    @property
    def is_serving(self) -> bool:
        """A worker that is on its way to new weights counts, since requests wait for it."""
        able = (not (link.serving.released or self._has_failed(link)) for link in self.decoders)
        return not self.orders.released and any(able)

    def current_links(self) -> list[Link]:
        """Those that may begin a request, which is only ever on the recorded weights."""
        if not self.orders.number:
            return self.links
        if self.orders.released:
            return []
        return [
            link for link in self.links if not (link.serving.pausing or link.serving.released or self.is_outdated(link))
        ]

    def adapters(self) -> dict[str, str]:
        """The digest of each."""
        loaded = {name: digest for link in self.links for name, digest in link.serving.adapters.items()}
        ordered = {name: source and source.digest for name, source in self.orders.adapters.items()}
        return {name: digest for name, digest in (loaded | ordered).items() if digest}

    def recount(self) -> None:
        if self.links:
            self.orders = self.recorded.for_any(link.info for link in self.links)
        if decoders := self.decoders:
            self.max_model_len = max(link.info.max_model_len for link in decoders)
        if any(link.info.role == "decode" and link.state != "stalled" for link in self.links):
            self.last_served = time.monotonic()


@dataclass(eq=False)
class MediaPool:
    role: MediaRole
    name: str
    links: list[Link] = field(default_factory=list)
    created: int = field(default_factory=lambda: int(time.time()))
    last_served: float = float("-inf")

    @property
    def queue(self) -> str:
        return f"{self.role} {self.name}"

    def workers(self) -> list[Link]:
        return self.links


@dataclass
class _Listed:
    info: WorkerInfo
    next_try: float = 0.0
    ever_tried: bool = False


class Fleet:
    def __init__(
        self, guard: Guard, recovery_timeout: float, changed: Callable[[], None], aborted: Callable[[Abort], None]
    ) -> None:
        self._aborted = aborted
        self._aborts: deque[str] = deque(maxlen=1000)
        self._orders: dict[str, Orders] = {}
        self._recorded: dict[str, int] = {}
        self.links: dict[str, Link] = {}
        self.guard = guard
        self._recovery_timeout = recovery_timeout
        self._changed = changed
        self._listed: dict[str, _Listed] = {}
        self._models: dict[tuple[str, str], ServedModel] = {}
        self._pools: dict[tuple[MediaRole, str], MediaPool] = {}
        self._has_list = False
        self._settled_by = time.monotonic() + SETTLING_SECONDS

    @property
    def has_settled(self) -> bool:
        """Whether a new router has met the workers that there are, if any. Once it has, that stays so."""
        met = all(entry.ever_tried or self.links[id_].connected for id_, entry in self._listed.items())
        if self._has_list and met and all(model.text for model in self._models.values()):
            self._settled_by = 0.0
        return self._has_list and time.monotonic() > self._settled_by

    def worker(self, worker_id: str) -> Link:
        if (link := self.links.get(worker_id)) and link.connected:
            return link
        raise ApiError(404, "No worker has that id; see /cluster.", param="worker")

    async def ask_all(self, question: Question, only: str | None = None) -> list[tuple[Link, Reply]]:
        """The replies of those that give one."""
        links = self.links.values() if only is None else [self.worker(only)]
        able = [link for link in links if link.connected and link.info.keeps_records]
        replies = await asyncio.gather(*(link.ask(question, REPLY_SECONDS) for link in able))
        return [(link, reply) for link, reply in zip(able, replies, strict=True) if reply]

    def listed(self, workers: list[WorkerInfo]) -> None:
        self._listed = {info.id: self._listed.get(info.id) or _Listed(info) for info in workers}
        self._has_list = True
        self._connect()

    def ordered(self, stored: list[Orders], are_all: bool = True) -> None:
        """What the registry has."""
        self._recorded = ({} if are_all else self._recorded) | {orders.model: orders.number for orders in stored}
        for orders in stored:
            self._learn(orders)

    def unrecorded_orders(self) -> list[Orders]:
        return [orders for name, orders in self._orders.items() if orders.number > self._recorded.get(name, 0)]

    def _learn(self, orders: Orders) -> None:
        if orders.number > self._orders.get(orders.model, Orders("")).number:
            self._orders[orders.model] = orders
            for model in (model for model in self._models.values() if model.name == orders.model):
                model.recorded = model.orders = orders
                model.recount()
                for link in model.links:
                    link.pass_on(orders)
            self._changed()

    def abort(self, abort: Abort) -> None:
        if abort.id not in self._aborts:
            self._aborts.append(abort.id)
            self._aborted(abort)

    async def tend(self) -> None:
        while True:
            await asyncio.sleep(TICK_SECONDS)
            cutoff = time.monotonic() - self._recovery_timeout
            self._models = {key: m for key, m in self._models.items() if m.links or m.last_served > cutoff}
            for model in self._models.values():
                model.recount()
            for pool in self._pools.values():
                pool.last_served = time.monotonic() if pool.links else pool.last_served
            for link in list(self.links.values()):
                link.tick(TICK_SECONDS)
            self._connect()

    def _connect(self) -> None:
        for worker_id, entry in self._listed.items():
            if worker_id not in self.links and entry.next_try <= time.monotonic():
                self.links[worker_id] = Link(
                    entry.info, self.guard, self._reported, self._got_text, self._lost, self.abort
                )

    def _model_of(self, link: Link) -> ServedModel:
        key = link.info.model, link.info.fingerprint.tokenizer
        if key not in self._models:
            self._models[key] = ServedModel(
                encoders=self.expected_pool("encode", link.info.model).links,
                name=(name := link.info.model),
                is_simulated=link.info.kernels == SIMULATED,
                recorded=self._orders.get(name, Orders(name)),
            )
        return self._models[key]

    def expected_pool(self, role: MediaRole, name: str) -> MediaPool:
        """It may have no workers yet."""
        return self._pools.setdefault((role, name), MediaPool(role, name))

    def pools(self, *roles: MediaRole) -> list[MediaPool]:
        """As with models, one that has just lost its last worker stays."""
        cutoff = time.monotonic() - self._recovery_timeout
        alive = (pool for pool in self._pools.values() if pool.links or pool.last_served > cutoff)
        return sorted((pool for pool in alive if pool.role in roles), key=lambda pool: pool.name)

    def pool(self, role: MediaRole, name: str | None) -> MediaPool:
        pools = {pool.name: pool for pool in self.pools(role)}
        if not (pools or self.has_settled):
            raise ApiError(503, "No worker is ready yet; try again shortly.", code="no_workers")
        if not pools:
            message = f"This cluster has no {role} worker; start one, or give `baton serve` --{role}-model."
            raise ApiError(404, message, param="model", code="model_not_found")
        return _chosen(pools, name, list(pools))

    def _group_of(self, link: Link) -> list[Link]:
        role = link.info.role
        return (
            self._model_of(link).links
            if role == "prefill" or role == "decode"
            else self.expected_pool(role, link.info.model).links
        )

    def _reported(self, link: Link) -> None:
        if link.info.role not in ROLES:
            if link not in (group := self._group_of(link)):
                group.append(link)
            self._changed()
            return
        model = self._model_of(link)
        if (heard := link.serving.orders) and heard.number > model.recorded.number:
            self._learn(heard)
        if link not in model.links:
            link.pass_on(model.recorded)
            self._warn_of_differences(link.info)
            model.links.append(link)
            model.recount()
            if model.text is None:
                link.fetch_text()
        self._changed()

    def _warn_of_differences(self, info: WorkerInfo) -> None:
        for link in self.links.values():
            other = link.info
            is_partner = link.connected and other.model == info.model and {other.role, info.role} == set(ROLES)
            if is_partner and not info.pairs_with(other):
                log.warning(
                    "%s worker %s and %s worker %s will never be paired: they differ in %s",
                    *(info.role, info.id, other.role, other.id, ", ".join(info.differences(other))),
                )

    def _got_text(self, link: Link, assets: TextAssets) -> None:
        model = self._model_of(link)
        if model.text is None:
            model.text = ModelText(assets)
            model.text.sandbox.server.warm_up()
            self._changed()

    def _lost(self, link: Link) -> None:
        info, entry = link.info, self._listed.get(link.info.id)
        del self.links[info.id]
        if link.connected:
            log.info("%s worker %s %s", info.role, info.id, "has left" if link.state == "draining" else "was lost")
            self._group_of(link).remove(link)
        elif entry and not entry.ever_tried:
            log.warning(
                "cannot talk to %s worker %s at %s; if it is alive, check its --advertise-host and the cluster secret",
                *(info.role, info.id, info.address),
            )
        if entry:
            entry.ever_tried, entry.next_try = True, time.monotonic() + RECONNECT_SECONDS
        self._changed()

    def models(self) -> list[ServedModel]:
        """One for each name. A model that has just lost its last decode worker stays, and its requests wait."""
        cutoff = time.monotonic() - self._recovery_timeout
        usable = [m for m in self._models.values() if m.text and (m.decoders or m.last_served > cutoff)]
        return list({m.name: m for m in sorted(usable, key=lambda m: len(m.decoders))}.values())

    def exactly(self, name: str, vocabulary: str) -> ServedModel | None:
        ready = (model for model in self._models.values() if model.name == name and model.decoders)
        return next((model for model in ready if model.text and model.text.vocabulary == vocabulary), None)

    def state_of(self, link: Link) -> str:
        """As an operator sees it."""
        if link.state != "ready" or link.info.role not in ROLES:
            return link.state
        is_outdated, serving = self._model_of(link).is_outdated(link), link.serving
        if serving.pausing or (is_outdated and not serving.problem):
            return "updating"
        return "released" if serving.released else "outdated" if is_outdated else "ready"

    def resolve(self, name: str | None) -> tuple[ServedModel, str | None]:
        """A request's `model` may also name an adapter, alone or as `base:adapter`."""
        models = self.models()
        for model in models:
            if model.name == name:
                return model, None
        for model in models if name else ():
            assert name
            for adapter in (name, name.removeprefix(f"{model.name}:")):
                if adapter in model.adapters():
                    return model, adapter
        return self.find(name), None

    def find(self, name: str | None) -> ServedModel:
        models = {model.name: model for model in self.models()}
        if name not in models and (others := [p for p in self.pools(*SERVING_ROLES) if p.name == name]):
            raise ApiError(400, f"{name} is the {others[0].role} pool's model, and writes no text.", param="model")
        if not models:
            raise ApiError(503, "No worker is ready yet; try again shortly.", code="no_workers")
        if name in models:
            return models[name]
        return _chosen(models, name, [*models, *(each for model in models.values() for each in model.adapters())])


def _chosen(served: dict[str, T], name: str | None, names: list[str]) -> T:
    if name in served:
        return served[name]
    if not name and len(served) == 1:
        return next(iter(served.values()))
    choices = ", ".join(map(repr, names[:50]))
    if not name:
        raise ApiError(400, f"Set model to one of {choices}.", param="model")
    raise ApiError(404, f"No model is named {name[:200]!r}; use {choices}.", param="model", code="model_not_found")
