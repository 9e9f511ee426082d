"""Everything that a running router holds. None of it has to outlive the process."""

import asyncio
from contextlib import closing

from baton.metadata.registry import Registry
from baton.protocol.channel import SocketGuard
from baton.protocol.keys import ClusterKeys
from baton.protocol.messages import Abort
from baton.protocol.stats import Timeline, TimelineQuery
from baton.protocol.workers import ROLES
from baton.router.cluster.dispatcher import Dispatcher
from baton.router.cluster.model_controller import ModelController
from baton.router.cluster.worker_registry import SERVING_ROLES, WorkerRegistry
from baton.router.http.auth import AccessControl
from baton.router.http.dialects import UnknownFields
from baton.router.http.tenant_memory import TenantMemory
from baton.router.serving.core import ServingCore
from baton.router.serving.rate_limits import RateLimits
from baton.router.settings import RouterMediaSettings, RouterSettings, TelemetrySettings
from baton.router.store.interface import Stores
from baton.router.store.media_files import MediaFiles
from baton.router.telemetry.metrics import Metrics
from baton.router.telemetry.recorder import TimelineRecorder
from baton.runtime.shutdown import while_running

PUBLISH_SECONDS = 0.25
PAUSE_CHECK_SECONDS = 0.1


class AppState:
    def __init__(
        self,
        settings: RouterSettings,
        telemetry: TelemetrySettings,
        access: AccessControl,
        keys: ClusterKeys | None,
        stores: Stores | None,
        registry: Registry,
        media: RouterMediaSettings,
        files: MediaFiles,
    ) -> None:
        self.media, self.files = media, files
        self.settings = settings
        self.access = access
        self.stores = stores
        self.store = stores.responses if stores else None
        self.is_draining = False
        self.memory = TenantMemory(settings.tenant_memory_mib << 20, settings.queue_timeout)
        self.dispatcher = Dispatcher(settings)
        self.worker_registry = WorkerRegistry(
            SocketGuard(keys), settings.recovery_timeout, self._workers_changed, self._abort, self._running
        )
        self.model_controller = ModelController(self.worker_registry, registry)
        self._registry = registry
        self.metrics = Metrics(self.worker_registry, self.dispatcher, telemetry.metric_labels)
        self.recorder = TimelineRecorder(telemetry, self.worker_registry)
        self.rate_limits = RateLimits(self.worker_registry.usage)
        self.core = ServingCore(settings, media, self.worker_registry, self.dispatcher, self.metrics, self.rate_limits)
        self.unknown_fields = UnknownFields()
        self.started = asyncio.Event()
        """It is set once --min-workers workers have joined."""

    def _workers_changed(self) -> None:
        self.dispatcher.schedule_dispatch()
        if not self.started.is_set() and self._has_enough_workers():
            self.started.set()

    def _has_enough_workers(self) -> bool:
        joined = [worker for worker in self.worker_registry.workers.values() if worker.connected]
        if name := self.settings.min_workers_model:
            joined = [worker for worker in joined if worker.info.model == name or worker.info.role not in ROLES]
        if len(joined) < self.settings.min_workers:
            return False
        if self.worker_registry.models():
            return True
        has_language_workers = any(worker.info.role in ROLES for worker in joined)
        return not has_language_workers and bool(self.worker_registry.pools(*SERVING_ROLES))

    def _abort(self, abort: Abort) -> None:
        self.core.abort(abort)

    def _running(self, query: TimelineQuery) -> list[Timeline]:
        return self.recorder.running(query)

    @property
    def healthy(self) -> bool:
        serving = (model.is_serving for model in self.worker_registry.models())
        media = (
            worker.state == "ready" for pool in self.worker_registry.pools(*SERVING_ROLES) for worker in pool.workers
        )
        return self.started.is_set() and (any(serving) or any(media))

    async def _ack_pauses(self) -> None:
        """Tells each pausing worker when this router no longer needs it, so that it can change its weights."""
        while True:
            await asyncio.sleep(PAUSE_CHECK_SECONDS)
            for worker in self.worker_registry.workers.values():
                if worker.status.pausing and not (
                    worker.is_leaving or worker.is_in_use or self.dispatcher.needs(worker)
                ):
                    worker.ack_pause()

    async def _publish_load(self) -> None:
        """Publishes the metrics, and tells each worker how many jobs are queued for its model, for the planner."""
        while True:
            await asyncio.sleep(PUBLISH_SECONDS)
            self.metrics.publish()
            self.rate_limits.count_output()
            backlogs = {worker: jobs for model, jobs in self.dispatcher.backlogs().items() for worker in model.workers}
            for worker in self.worker_registry.workers.values():
                worker.tell_backlog(backlogs.get(worker, 0))

    async def run(self) -> None:
        with closing(self.recorder):
            loops = self.worker_registry.tend(), self.dispatcher.sweep(), self._publish_load(), self._ack_pauses()
            watching = self._registry.watch(self.worker_registry.listed, self.worker_registry.specs_stored)
            await while_running(
                watching, self.model_controller.restore_forever(), self.worker_registry.usage.run(), *loops
            )
