"""Everything that a running router holds. None of it has to outlive the process."""

import asyncio
from contextlib import closing

from metadata.registry import Registry
from protocol.channel import Guard
from protocol.isolation.tenants import TENANT
from protocol.keys import Keys
from protocol.messages import Abort
from protocol.shutdown import while_running
from protocol.workers import ROLES
from router.answer import Answer
from router.api.access import Access
from router.api.dialects import UnknownFields
from router.api.memory import TenantMemory
from router.cluster.dispatcher import Dispatcher
from router.cluster.fleet import SERVING_ROLES, Fleet
from router.cluster.steward import Steward
from router.media.files import Files
from router.settings import RouterMediaSettings, RouterSettings, TelemetrySettings
from router.store.interface import Store
from router.telemetry.metrics import Metrics
from router.telemetry.recorder import Recorder

SHARING_SECONDS = 0.25
CLEARING_SECONDS = 0.1


class Router:
    def __init__(
        self,
        settings: RouterSettings,
        telemetry: TelemetrySettings,
        access: Access,
        keys: Keys | None,
        store: Store | None,
        registry: Registry,
        media: RouterMediaSettings,
        files: Files,
    ) -> None:
        self.media, self.files = media, files
        self.settings = settings
        self.access = access
        self.store = store
        self.is_draining = False
        self.memory = TenantMemory(settings.tenant_memory_mib << 20, settings.queue_timeout)
        self.dispatcher = Dispatcher(settings)
        self.errands = self.dispatcher.errands
        self.fleet = Fleet(Guard(keys), settings.recovery_timeout, self._fleet_changed, self._abort)
        self.steward = Steward(self.fleet, registry)
        self._registry = registry
        self.metrics = Metrics(self.fleet, self.dispatcher, telemetry.metric_labels)
        self.recorder = Recorder(telemetry, self.fleet)
        self.unknown_fields = UnknownFields()
        self.answers: set[Answer] = set()
        """Those that a connection waits for."""
        self.detached: set[Answer] = set()
        self.started = asyncio.Event()
        """Set once the workers that were waited for have joined."""

    def cache_scope(self) -> str:
        """Only requests with the same one share what is cached: a cache hit shows in usage, and in timing."""
        return "" if self.settings.share_prefix_cache else TENANT.get()

    def _fleet_changed(self) -> None:
        self.dispatcher.dispatch_soon()
        self.errands.workers_changed()
        if not self.started.is_set():
            joined = [link for link in self.fleet.links.values() if link.connected]
            is_only_media = not any(link.info.role in ROLES for link in joined) and self.fleet.pools(*SERVING_ROLES)
            if len(joined) >= self.settings.min_workers and (self.fleet.models() or is_only_media):
                self.started.set()

    def _abort(self, abort: Abort) -> None:
        for answer in (*self.answers, *self.detached):
            is_meant = abort.request_id in (None, answer.trail.response_id, answer.trail.request_id)
            if is_meant and abort.model in (None, answer.plan.model.name):
                answer.abort()

    @property
    def healthy(self) -> bool:
        serving = (model.is_serving for model in self.fleet.models())
        media = (link.state == "ready" for pool in self.fleet.pools(*SERVING_ROLES) for link in pool.links)
        return self.started.is_set() and (any(serving) or any(media))

    async def _clear_workers(self) -> None:
        while True:
            await asyncio.sleep(CLEARING_SECONDS)
            for link in self.fleet.links.values():
                if link.serving.pausing and not (link.is_leaving or link.is_in_use or self.dispatcher.needs(link)):
                    link.clear()

    async def _share_figures(self) -> None:
        while True:
            await asyncio.sleep(SHARING_SECONDS)
            self.metrics.publish()
            backlogs = {link: jobs for model, jobs in self.dispatcher.backlogs().items() for link in model.links}
            for link in self.fleet.links.values():
                link.tell_backlog(backlogs.get(link, 0))

    async def run(self) -> None:
        with closing(self.recorder):
            tending = self.fleet.tend(), self.dispatcher.sweep(), self._share_figures(), self._clear_workers()
            watching = self._registry.watch(self.fleet.listed, self.fleet.ordered)
            await while_running(watching, self.steward.restore_forever(), *tending)
