"""Everything that a running router holds. None of it has to outlive the process."""

import asyncio

from metadata.registry import Registry
from protocol.channel import Guard
from protocol.keys import Keys
from protocol.shutdown import while_running
from router.answer import Answer
from router.api.access import Access
from router.api.dialects import UnknownFields
from router.cluster.dispatcher import Dispatcher
from router.cluster.fleet import Fleet
from router.metrics import Metrics
from router.settings import RouterSettings
from router.store.interface import Store


class Router:
    def __init__(self, settings: RouterSettings, access: Access, keys: Keys | None, store: Store | None) -> None:
        self.settings = settings
        self.access = access
        self.store = store
        self.is_draining = False
        self.dispatcher = Dispatcher(settings)
        self.fleet = Fleet(Guard(keys), settings.recovery_timeout, self._fleet_changed)
        self.metrics = Metrics(self.fleet, self.dispatcher)
        self.unknown_fields = UnknownFields()
        self.answers: set[Answer] = set()
        self.started = asyncio.Event()
        """Set once the workers that were waited for have joined."""

    def _fleet_changed(self) -> None:
        self.dispatcher.dispatch_soon()
        if not self.started.is_set():
            joined = sum(link.connected for link in self.fleet.links.values())
            if joined >= self.settings.min_workers and self.fleet.models():
                self.started.set()

    @property
    def healthy(self) -> bool:
        return self.started.is_set() and any(model.decoders for model in self.fleet.models())

    async def run(self, registry: Registry) -> None:
        await while_running(registry.watch(self.fleet.listed), self.fleet.tend(), self.dispatcher.sweep())
