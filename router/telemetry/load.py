"""The whole cluster's load, for an inference gateway. The figures come from the workers, so all routers agree."""

from typing import NamedTuple

from baton.router.cluster.dispatcher import Dispatcher
from baton.router.cluster.worker_registry import WorkerRegistry


class ClusterLoad(NamedTuple):
    waiting: int
    running: int
    kv_usage: float

    @classmethod
    def of(cls, worker_registry: WorkerRegistry, dispatcher: Dispatcher) -> "ClusterLoad":
        decoders = [worker for worker in worker_registry.workers.values() if worker.connected and worker.info.ends_jobs]
        backlogs: dict[str, int] = {}
        for worker in decoders:
            backlogs[worker.info.model] = max(worker.load.backlog, backlogs.get(worker.info.model, 0))
        loads = [worker.load for worker in decoders]
        blocks = sum(load.kv_blocks_total for load in loads)
        return cls(
            waiting=max(sum(backlogs.values()), dispatcher.num_waiting_jobs) + sum(load.waiting for load in loads),
            running=sum(load.running for load in loads),
            kv_usage=sum(load.kv_blocks_held for load in loads) / blocks if blocks else 1.0,
        )
