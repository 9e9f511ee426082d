"""The whole cluster's load in three figures, for a gateway. They come from the workers, so all routers agree."""

from typing import NamedTuple

from router.cluster.dispatcher import Dispatcher
from router.cluster.fleet import Fleet


class ClusterLoad(NamedTuple):
    waiting: int
    running: int
    kv_usage: float

    @classmethod
    def of(cls, fleet: Fleet, dispatcher: Dispatcher) -> "ClusterLoad":
        decoders = [link for link in fleet.links.values() if link.connected and link.info.role == "decode"]
        backlogs: dict[str, int] = {}
        for link in decoders:
            backlogs[link.info.model] = max(link.load.backlog, backlogs.get(link.info.model, 0))
        loads = [link.load for link in decoders]
        blocks = sum(load.kv_blocks_total for load in loads)
        return cls(
            waiting=max(sum(backlogs.values()), len(dispatcher)) + sum(load.waiting for load in loads),
            running=sum(load.running for load in loads),
            kv_usage=sum(load.kv_blocks_held for load in loads) / blocks if blocks else 1.0,
        )
