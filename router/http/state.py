"""Everything that a running router holds. None of it has to outlive the process."""

import asyncio
from contextlib import closing

from baton.metadata.registry import Registry
from baton.protocol.channel import SocketGuard
from baton.protocol.keys import ClusterKeys
from baton.protocol.messages import Abort
from baton.protocol.workers import ROLES
from baton.router.cluster.dispatcher import Dispatcher
from baton.router.cluster.model_controller import ModelController
from baton.router.cluster.worker_registry import SERVING_ROLES, WorkerRegistry
from baton.router.http.auth import AccessControl
from baton.router.http.dialects import UnknownFields
from baton.router.http.tenant_memory import TenantMemory
from baton.router.serving.request_state import RequestState
from baton.router.settings import RouterMediaSettings, RouterSettings, TelemetrySettings
from baton.router.store.interface import Store
from baton.router.store.media_files import MediaFiles
from baton.router.telemetry.metrics import Metrics
from baton.router.telemetry.recorder import TimelineRecorder
from baton.runtime.isolation.tenants import TENANT
from baton.runtime.shutdown import while_running

SHARING_SECONDS = 0.25
CLEARING_SECONDS = 0.1


class AppState:
    def __init__(
        self,
        settings: RouterSettings,
        telemetry: TelemetrySettings,
        access: AccessControl,
        keys: ClusterKeys | None,
        store: Store | None,
        registry: Registry,
        media: RouterMediaSettings,
        files: MediaFiles,
    ) -> None:
        self.media, self.files = media, files
        self.settings = settings
        self.access = access
        self.store = store
        self.is_draining = False
        self.memory = TenantMemory(settings.tenant_memory_mib << 20, settings.queue_timeout)
        self.dispatcher = Dispatcher(settings)
        self.worker_registry = WorkerRegistry(
            SocketGuard(keys), settings.recovery_timeout, self._fleet_changed, self._abort
        )
        self.model_controller = ModelController(self.worker_registry, registry)
        self._registry = registry
        self.metrics = Metrics(self.worker_registry, self.dispatcher, telemetry.metric_labels)
        self.recorder = TimelineRecorder(telemetry, self.worker_registry)
        self.unknown_fields = UnknownFields()
        self.answers: set[RequestState] = set()
        """Those that a connection waits for."""
        self.detached: set[RequestState] = set()
        self.started = asyncio.Event()
        """Set once the workers that were waited for have joined."""

    def cache_scope(self) -> str:
        """Only requests with the same one share what is cached: a cache hit shows in usage, and in timing."""
        return "" if self.settings.share_prefix_cache else TENANT.get()

    def _fleet_changed(self) -> None:
        self.dispatcher.workers_changed()
        if not self.started.is_set():
            joined = [worker for worker in self.worker_registry.workers.values() if worker.connected]
            is_only_media = not any(worker.info.role in ROLES for worker in joined) and self.worker_registry.pools(
                *SERVING_ROLES
            )
            if len(joined) >= self.settings.min_workers and (self.worker_registry.models() or is_only_media):
                self.started.set()

    def _abort(self, abort: Abort) -> None:
        for request_state in (*self.answers, *self.detached):
            is_meant = abort.request_id in (None, request_state.trace.response_id, request_state.trace.request_id)
            if is_meant and abort.model in (None, request_state.plan.model.name):
                request_state.abort()

    @property
    def healthy(self) -> bool:
        serving = (model.is_serving for model in self.worker_registry.models())
        media = (
            worker.state == "ready" for pool in self.worker_registry.pools(*SERVING_ROLES) for worker in pool.workers
        )
        return self.started.is_set() and (any(serving) or any(media))

    async def _clear_workers(self) -> None:
        while True:
            await asyncio.sleep(CLEARING_SECONDS)
            for worker in self.worker_registry.workers.values():
                if worker.status.pausing and not (
                    worker.is_leaving or worker.is_in_use or self.dispatcher.needs(worker)
                ):
                    worker.clear()

    async def _share_figures(self) -> None:
        while True:
            await asyncio.sleep(SHARING_SECONDS)
            self.metrics.publish()
            backlogs = {worker: jobs for model, jobs in self.dispatcher.backlogs().items() for worker in model.workers}
            for worker in self.worker_registry.workers.values():
                worker.tell_backlog(backlogs.get(worker, 0))

    async def run(self) -> None:
        with closing(self.recorder):
            tending = self.worker_registry.tend(), self.dispatcher.sweep(), self._share_figures(), self._clear_workers()
            watching = self._registry.watch(self.worker_registry.listed, self.worker_registry.specs_stored)
            await while_running(watching, self.model_controller.restore_forever(), *tending)
