"""Baton's placement, and two plain ones to hold it against."""

import sys
from collections.abc import Callable
from itertools import count

from baton.benchmarks.settings import Policy
from baton.benchmarks.simulation.worker import VirtualWorker
from baton.router.cluster.dispatcher import LOOK_AHEAD
from baton.router.cluster.placement import PlacementRequest, Route, place


class Placement:
    """One job's choice of workers, which is asked for again for as long as the job waits."""

    def __init__(self, policy: Policy, workers: list[VirtualWorker]) -> None:
        self._policy = policy
        self._workers = workers
        self._decoders = [worker for worker in workers if worker.info.role == "decode"]
        self._prefillers = [worker for worker in workers if worker.info.role == "prefill"]
        self._turns = count()
        # Round robin amounts to a queue for each worker, so the jobs of a busy one must not hold up the others'.
        self.look_ahead = sys.maxsize if policy == "round-robin" else LOOK_AHEAD

    def for_job(self, demand: PlacementRequest) -> Callable[[float], Route[VirtualWorker] | None]:
        """The function takes the time waited, and gives None if the job has to wait on."""
        turn = next(self._turns)

        def pick(pool: list[VirtualWorker]) -> VirtualWorker:
            first = turn % len(pool)
            if self._policy == "round-robin":
                return pool[first]
            return min(pool[first:] + pool[:first], key=lambda w: (not w.room, w.queued_tokens, w.num_jobs))

        def choose() -> Route[VirtualWorker]:
            decode, has_reader = pick(self._decoders), self._prefillers and demand.fits(self._prefillers[0])
            stays = not has_reader or demand.uncached(decode) <= (demand.local_tokens or 0)
            return Route(decode, None if stays else pick(self._prefillers))

        if self._policy == "baton":
            return lambda waited: place(demand, self._workers, waited)
        if self._policy == "round-robin":
            fixed = choose()
            return lambda _waited: _if_room(fixed)
        return lambda _waited: _if_room(choose())


def _if_room(route: Route[VirtualWorker]) -> Route[VirtualWorker] | None:
    return route if route.decode.room and (route.prefill is None or route.prefill.room) else None
