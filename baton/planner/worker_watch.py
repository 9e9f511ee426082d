"""The planner's sessions with one model's workers. It gets the same reports as a router, so it needs no router."""

import time

from baton.planner.demand import PoolMember
from baton.protocol.channel import SocketGuard
from baton.protocol.messages import Flip, Report
from baton.protocol.worker_client import WorkerClient
from baton.protocol.workers import ROLES, RoleName, WorkerInfo

STALE_SECONDS = 4.0
FLIP_SECONDS = 20.0


class _WatchedWorker(WorkerClient):
    def __init__(self, info: WorkerInfo, guard: SocketGuard) -> None:
        super().__init__(info, guard, "planner")
        self.is_exiting = False
        self._reported_at = time.monotonic()

    @property
    def is_stale(self) -> bool:
        return self.is_closed or time.monotonic() - self._reported_at >= STALE_SECONDS

    def on_report(self, report: Report) -> None:
        super().on_report(report)
        self._reported_at = time.monotonic()
        if report.load.state == "draining" and not report.load.next_role:
            self.is_exiting = True
            self.close()  # a draining worker exits only once all its clients have disconnected

    def on_progress(self) -> None:
        self._reported_at = time.monotonic()


class WorkerWatch:
    def __init__(self, guard: SocketGuard, model: str | None) -> None:
        self.model = model
        self.models: set[str] = set()
        """The names of all language models that have workers in the registry."""
        self._guard = guard
        self._listed: dict[str, WorkerInfo] = {}
        self._workers: dict[str, _WatchedWorker] = {}

    def listed(self, workers: list[WorkerInfo]) -> None:
        """Takes the registry's current list of workers, and connects to the new ones."""
        workers = [info for info in workers if info.role in ROLES]
        self.models = {info.model for info in workers}
        if self.model is None and len(self.models) == 1:
            (self.model,) = self.models
        self._listed = {info.id: info for info in workers if info.model == self.model}
        for worker_id in self._listed.keys() - self._workers.keys():
            self._workers[worker_id] = _WatchedWorker(self._listed[worker_id], self._guard)

    @property
    def is_paused(self) -> bool:
        return any(worker.connected and worker.load.is_paused for worker in self._workers.values())

    def members(self) -> list[PoolMember]:
        """Returns the workers that are not exiting, and reconnects to those whose sessions have gone stale.

        As in a router, a healthy session outlives the worker's registry entry.
        """
        members = []
        for worker_id, worker in list(self._workers.items()):
            if worker.is_stale:
                worker.close()
                if worker_id not in self._listed:
                    del self._workers[worker_id]
                    continue
                if worker.is_exiting:
                    continue
                self._workers[worker_id] = _WatchedWorker(self._listed[worker_id], self._guard)
            pool: RoleName = "decode" if worker.pool == "decode" else "prefill"
            members.append(PoolMember(worker_id, pool, worker.load if worker.connected else None))
        return members

    async def flip(self, worker_id: str, role: RoleName) -> str | None:
        """Switches a worker to another role. Returns None if that worked, and otherwise the reason why it did not."""
        worker = self._workers[worker_id]
        if reply := await worker.call(Flip(role, FLIP_SECONDS), FLIP_SECONDS + STALE_SECONDS):
            return reply.refusal
        return "it has left" if worker.is_closed else "it did not answer"

    def close(self) -> None:
        for worker in self._workers.values():
            worker.close()
