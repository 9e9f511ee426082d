"""The workers that a router is connected to, and the models that they serve.

The metadata registry is used only to discover workers. A session outlives its worker's entry there, so serving goes on
whatever happens to that registry.
"""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import islice
from typing import TypeVar

from baton.protocol.channel import SocketGuard
from baton.protocol.messages import Abort, FetchTextAssets, RpcCall, RpcReply, UsageReport
from baton.protocol.model_spec import ModelSpec
from baton.protocol.stats import Timeline, TimelineQuery
from baton.protocol.workers import ROLES, MediaRole, ModelTask, TextAssets, WorkerInfo
from baton.router.cluster.usage_ledger import UsageLedger
from baton.router.cluster.worker_handle import WorkerHandle
from baton.router.errors import ApiError
from baton.router.text.model_text import ModelText

log = logging.getLogger(__name__)

T = TypeVar("T")

TICK_SECONDS = 0.1
RECONNECT_SECONDS = 0.5
REPLY_SECONDS = 2.0
SETTLING_SECONDS = 10.0
USAGE_RELAYS = 2
"""How many workers relay this router's usage to the others. One would do, until it froze."""
SERVING_ROLES: tuple[MediaRole, ...] = ("transcribe", "speak", "image", "video")
"""The media roles whose models a request can name. Encode workers only serve a language model."""


@dataclass(eq=False)
class ServedModel:
    """A language model, with the workers that announce its name and share its tokenizer."""

    name: str
    workers: list[WorkerHandle] = field(default_factory=list)
    is_simulated: bool = False
    encoders: list[WorkerHandle] = field(default_factory=list)
    awaiting_encoder: set[object] = field(default_factory=set)
    """The jobs with images that are on workers and have no token yet."""
    text: ModelText | None = None
    max_model_len: int = 0
    created: int = field(default_factory=lambda: int(time.time()))
    last_served: float = float("-inf")
    recorded: ModelSpec = field(default_factory=lambda: ModelSpec(""))
    """The latest spec that was recorded under the model's name."""
    spec: ModelSpec = field(default_factory=lambda: ModelSpec(""))
    """The recorded spec as far as it applies to these workers, which may have been started with other weights."""

    @property
    def aliases(self) -> tuple[str, ...]:
        return self.text.assets.aliases if self.text else ()

    def names(self, adapter: str | None = None) -> tuple[str, ...]:
        """Returns all names by which a request may ask for the model, or for this adapter of it."""
        return (adapter, f"{self.name}:{adapter}") if adapter else (self.name, *self.aliases)

    @property
    def task(self) -> ModelTask:
        return self.text.assets.pooling.task if self.text and self.text.assets.pooling else "generate"

    @property
    def decoders(self) -> list[WorkerHandle]:
        """The ready workers on which jobs end. For a model that generates no text, those are its prefill workers."""
        return [worker for worker in self.workers if worker.info.ends_jobs and worker.state == "ready"]

    def is_outdated(self, worker: WorkerHandle) -> bool:
        wanted, status = self.spec.weights, worker.status
        if wanted is None or not wanted.is_for(worker.info):
            return False
        return (status.version, status.fingerprint.weights) != (wanted.name, wanted.source.digest)

    def _has_failed(self, worker: WorkerHandle) -> bool:
        """Whether a worker has tried to load the recorded weights, and is left with others or with none."""
        status = worker.status
        has_tried = bool(status.problem) and status.done >= self.spec.number
        return has_tried and (bool(status.released) or self.is_outdated(worker))

    @property
    def lacks_weights(self) -> bool:
        """Whether there are decode workers that should be serving, and none could load the recorded weights."""
        if not self.spec.number or self.spec.released:
            return False
        return bool(decoders := self.decoders) and all(map(self._has_failed, decoders))

    @property
    def is_serving(self) -> bool:
        """Whether a decode worker can serve. One that is loading new weights counts, since requests wait for it."""
        serving = (not (worker.status.released or self._has_failed(worker)) for worker in self.decoders)
        return not self.spec.released and any(serving)

    def current_workers(self) -> list[WorkerHandle]:
        """Returns the workers on which a new request may begin, which are those that have the recorded weights."""
        if not self.spec.number:
            return self.workers
        if self.spec.released:
            return []
        return [
            worker
            for worker in self.workers
            if not (worker.status.pausing or worker.status.released or self.is_outdated(worker))
        ]

    def adapters(self) -> dict[str, str]:
        """Returns the digest of each LoRA adapter, by name."""
        loaded = {name: digest for worker in self.workers for name, digest in worker.status.adapters.items()}
        recorded = {name: source and source.digest for name, source in self.spec.adapters.items()}
        return {name: digest for name, digest in (loaded | recorded).items() if digest}

    def refresh(self) -> None:
        """Updates the fields that are derived from the workers."""
        if self.workers:
            self.spec = self.recorded.for_any(worker.info for worker in self.workers)
        if decoders := self.decoders:
            self.max_model_len = max(worker.info.max_model_len for worker in decoders)
        if any(worker.info.ends_jobs and worker.state != "stalled" for worker in self.workers):
            self.last_served = time.monotonic()


@dataclass(eq=False)
class MediaPool:
    """The media workers that have one role and one model."""

    role: MediaRole
    name: str
    workers: list[WorkerHandle] = field(default_factory=list)
    created: int = field(default_factory=lambda: int(time.time()))
    last_served: float = float("-inf")

    @property
    def queue(self) -> str:
        return f"{self.role} {self.name}"

    def members(self) -> list[WorkerHandle]:
        return self.workers


@dataclass
class _ListedWorker:
    info: WorkerInfo
    next_try: float = 0.0
    ever_tried: bool = False


class WorkerRegistry:
    def __init__(
        self,
        guard: SocketGuard,
        recovery_timeout: float,
        changed: Callable[[], None],
        aborted: Callable[[Abort], None],
        running: Callable[[TimelineQuery], list[Timeline]],
    ) -> None:
        """`running` finds the requests that this router is serving, for a worker that asks on behalf of another."""
        self.usage = UsageLedger(self._broadcast_usage)
        self._aborted = aborted
        self._running = running
        self._aborts: deque[str] = deque(maxlen=1000)
        self._specs: dict[str, ModelSpec] = {}
        self._stored_numbers: dict[str, int] = {}
        self.workers: dict[str, WorkerHandle] = {}
        self.guard = guard
        self._recovery_timeout = recovery_timeout
        self._changed = changed
        self._listed: dict[str, _ListedWorker] = {}
        self._models: dict[tuple[str, str], ServedModel] = {}
        self._pools: dict[tuple[MediaRole, str], MediaPool] = {}
        self._has_list = False
        self._settled_by = time.monotonic() + SETTLING_SECONDS

    @property
    def has_settled(self) -> bool:
        """Whether a new router has tried to connect to all the listed workers, if any. Once true, it stays true."""
        tried_all = all(entry.ever_tried or self.workers[id_].connected for id_, entry in self._listed.items())
        if self._has_list and tried_all and all(model.text for model in self._models.values()):
            self._settled_by = 0.0
        return self._has_list and time.monotonic() > self._settled_by

    def worker(self, worker_id: str) -> WorkerHandle:
        if (worker := self.workers.get(worker_id)) and worker.connected:
            return worker
        raise ApiError(404, "No worker has that id; see /cluster.", param="worker")

    async def call_all(self, rpc: RpcCall, only: str | None = None) -> list[tuple[WorkerHandle, RpcReply]]:
        """Sends an RPC to every language worker, or to the one with the id `only`, and returns the replies."""
        workers = self.workers.values() if only is None else [self.worker(only)]
        callees = [worker for worker in workers if worker.connected and worker.info.kind != "media"]
        replies = await asyncio.gather(*(worker.call(rpc, REPLY_SECONDS) for worker in callees))
        return [(worker, reply) for worker, reply in zip(callees, replies, strict=True) if reply]

    def listed(self, workers: list[WorkerInfo]) -> None:
        """Takes the metadata registry's current list of workers, and connects to the new ones."""
        self._listed = {info.id: self._listed.get(info.id) or _ListedWorker(info) for info in workers}
        self._has_list = True
        self._connect()

    def specs_stored(self, stored: list[ModelSpec], are_all: bool = True) -> None:
        """Takes model specs that the metadata registry holds. `are_all` says whether it holds no others."""
        self._stored_numbers = ({} if are_all else self._stored_numbers) | {spec.model: spec.number for spec in stored}
        for spec in stored:
            self._adopt_spec(spec)

    def unrecorded_specs(self) -> list[ModelSpec]:
        return [spec for name, spec in self._specs.items() if spec.number > self._stored_numbers.get(name, 0)]

    def _adopt_spec(self, spec: ModelSpec) -> None:
        if spec.number > self._specs.get(spec.model, ModelSpec("")).number:
            self._specs[spec.model] = spec
            for model in (model for model in self._models.values() if model.name == spec.model):
                model.recorded = model.spec = spec
                model.refresh()
                for worker in model.workers:
                    worker.send_spec(spec)
            self._changed()

    def _broadcast_usage(self, report: UsageReport) -> None:
        for worker in islice((each for each in self.workers.values() if each.takes_jobs), USAGE_RELAYS):
            worker.send(report)

    def _relayed(self, message: Abort | UsageReport) -> None:
        if isinstance(message, Abort):
            self.abort(message)
        else:
            self.usage.on_report(message)

    def abort(self, abort: Abort) -> None:
        """Acts on an abort once, although every worker relays it."""
        if abort.id not in self._aborts:
            self._aborts.append(abort.id)
            self._aborted(abort)

    async def tend(self) -> None:
        """Runs the workers' timeouts, reconnects to lost workers, and forgets models whose workers are gone."""
        while True:
            await asyncio.sleep(TICK_SECONDS)
            cutoff = time.monotonic() - self._recovery_timeout
            self._models = {key: m for key, m in self._models.items() if m.workers or m.last_served > cutoff}
            for model in self._models.values():
                model.refresh()
            for pool in self._pools.values():
                pool.last_served = time.monotonic() if pool.workers else pool.last_served
            for worker in list(self.workers.values()):
                worker.tick(TICK_SECONDS)
            self._connect()

    def _connect(self) -> None:
        for worker_id, entry in self._listed.items():
            if worker_id not in self.workers and entry.next_try <= time.monotonic():
                self.workers[worker_id] = WorkerHandle(
                    entry.info, self.guard, self._reported, self._got_text, self._lost, self._relayed, self._running
                )

    def _model_of(self, worker: WorkerHandle) -> ServedModel:
        key = worker.info.model, worker.info.fingerprint.tokenizer
        if key not in self._models:
            self._models[key] = ServedModel(
                encoders=self.expected_pool("encode", worker.info.model).workers,
                name=(name := worker.info.model),
                is_simulated=worker.info.kind == "simulated",
                recorded=self._specs.get(name, ModelSpec(name)),
            )
        return self._models[key]

    def expected_pool(self, role: MediaRole, name: str) -> MediaPool:
        """Returns the pool of that role and model, and creates it if it has had no workers yet."""
        return self._pools.setdefault((role, name), MediaPool(role, name))

    def pools(self, *roles: MediaRole) -> list[MediaPool]:
        """Returns the pools of these roles. As with models, a pool that has just lost its last worker stays."""
        cutoff = time.monotonic() - self._recovery_timeout
        alive = (pool for pool in self._pools.values() if pool.workers or pool.last_served > cutoff)
        return sorted((pool for pool in alive if pool.role in roles), key=lambda pool: pool.name)

    def pool(self, role: MediaRole, name: str | None) -> MediaPool:
        pools = {pool.name: pool for pool in self.pools(role)}
        if not (pools or self.has_settled):
            raise ApiError(503, "No worker is ready yet; try again shortly.", code="no_workers")
        if not pools:
            message = f"This cluster has no {role} worker; start one, or give `baton serve` --{role}-model."
            raise ApiError(404, message, param="model", code="model_not_found")
        return _find_by_name(pools, name, list(pools))

    def _group_of(self, worker: WorkerHandle) -> list[WorkerHandle]:
        role = worker.info.role
        if role == "prefill" or role == "decode":
            return self._model_of(worker).workers
        return self.expected_pool(role, worker.info.model).workers

    def _reported(self, worker: WorkerHandle) -> None:
        role = worker.info.role
        if role != "prefill" and role != "decode":
            if worker not in (pool := self.expected_pool(role, worker.info.model)).workers:
                pool.workers.append(worker)
                pool.last_served = time.monotonic()
            self._changed()
            return
        model = self._model_of(worker)
        if (reported := worker.status.spec) and reported.number > model.recorded.number:
            self._adopt_spec(reported)
        if worker not in model.workers:
            worker.send_spec(model.recorded)
            self._warn_of_differences(worker.info)
            model.workers.append(worker)
            model.refresh()
            if model.text is None:
                worker.send(FetchTextAssets())
        self._changed()

    def _warn_of_differences(self, info: WorkerInfo) -> None:
        for worker in self.workers.values():
            other = worker.info
            is_partner = worker.connected and other.model == info.model and {other.role, info.role} == set(ROLES)
            if is_partner and not info.pairs_with(other):
                on_mixed_cpus = {info.fingerprint.arithmetic, other.fingerprint.arithmetic} == {"bfloat16", "float32"}
                log.warning(
                    "%s worker %s and %s worker %s will never be paired: they differ in %s%s",
                    *(info.role, info.id, other.role, other.id, ", ".join(info.differences(other))),
                    "; on CPUs of several kinds, give every worker --arithmetic float32" if on_mixed_cpus else "",
                )

    def _got_text(self, worker: WorkerHandle, assets: TextAssets) -> None:
        model = self._model_of(worker)
        if model.text is None:
            model.text = ModelText(assets)
            model.text.log_unknown_tool_format(model.name)
            model.text.sandbox.server.warm_up()
            self._changed()

    def _lost(self, worker: WorkerHandle) -> None:
        info, entry = worker.info, self._listed.get(worker.info.id)
        del self.workers[info.id]
        if worker.connected:
            log.info("%s worker %s %s", info.role, info.id, "has left" if worker.state == "draining" else "was lost")
            self._group_of(worker).remove(worker)
        elif entry and not entry.ever_tried:
            log.warning(
                "cannot talk to %s worker %s at %s; if it is alive, check its --advertise-host and the cluster secret",
                *(info.role, info.id, info.address),
            )
        if entry:
            entry.ever_tried, entry.next_try = True, time.monotonic() + RECONNECT_SECONDS
        self._changed()

    def models(self) -> list[ServedModel]:
        """Returns one model for each name. One that has just lost its last decode worker stays, and requests wait."""
        cutoff = time.monotonic() - self._recovery_timeout
        usable = [m for m in self._models.values() if m.text and (m.decoders or m.last_served > cutoff)]
        return list({m.name: m for m in sorted(usable, key=lambda m: len(m.decoders))}.values())

    def exactly(self, name: str, vocabulary: str) -> ServedModel | None:
        """Returns a ready model with this name and vocabulary, on which a stored job can resume."""
        ready = (model for model in self._models.values() if model.name == name and model.decoders)
        return next((model for model in ready if model.text and model.text.vocabulary == vocabulary), None)

    def state_of(self, worker: WorkerHandle) -> str:
        """Returns a worker's state as `/cluster` shows it, which also tells whether its weights are current."""
        if worker.state != "ready" or worker.info.role not in ROLES:
            return worker.state
        is_outdated, status = self._model_of(worker).is_outdated(worker), worker.status
        if status.pausing or (is_outdated and not status.problem):
            return "updating"
        return "released" if status.released else "outdated" if is_outdated else "ready"

    def resolve(self, name: str | None) -> tuple[ServedModel, str | None]:
        """Returns the model and the LoRA adapter that a request names. An adapter is `adapter` or `base:adapter`."""
        models = self.models()
        for model in models:
            if model.name == name:
                return model, None
        if name:
            for model in models:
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
        if aliased := [model for model in models.values() if name in model.aliases]:
            return aliased[0]
        return _find_by_name(models, name, [*models, *(each for model in models.values() for each in model.adapters())])


def _find_by_name(served: dict[str, T], name: str | None, names: list[str]) -> T:
    if name in served:
        return served[name]
    if not name and len(served) == 1:
        return next(iter(served.values()))
    choices = ", ".join(map(repr, names[:50]))
    if not name:
        raise ApiError(400, f"Set model to one of {choices}.", param="model")
    raise ApiError(404, f"No model is named {name[:200]!r}; use {choices}.", param="model", code="model_not_found")
