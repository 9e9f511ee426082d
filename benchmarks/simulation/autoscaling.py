"""Simulates autoscaling: replays traffic on virtual workers whose pools the real planner's policy sizes."""

from collections.abc import Callable
from typing import NamedTuple

from msgspec import structs

from baton.benchmarks.results import Run
from baton.benchmarks.simulation.replay import Replay, Simulation
from baton.benchmarks.simulation.worker import VirtualWorker
from baton.benchmarks.traffic import Conversation
from baton.planner.demand import PoolMember
from baton.planner.policy import ScalingPolicy, Sizes
from baton.planner.settings import PlannerSettings
from baton.protocol.workers import ROLES, RoleName


class Outcome(NamedTuple):
    """The result of a simulation with autoscaling."""

    run: Run
    worker_seconds: float
    """The cost up to the last arrival. A worker counts from when it is requested until it has drained."""
    decisions: list[tuple[float, str]]


class Autoscaling:
    """A replay in which the planner resizes the pools and flips workers between them.

    A worker that leaves or flips finishes its streams, where a real one would migrate them.
    """

    def __init__(
        self, simulation: Simulation, settings: PlannerSettings, initial_sizes: Sizes, finished: Callable[[], object]
    ) -> None:
        self._settings = settings
        self._policy = ScalingPolicy(settings, simulation.targets)
        self._replay = replay = Replay(simulation, initial_sizes["prefill"], initial_sizes["decode"], "baton", finished)
        self._clock = replay.clock
        self._pools: dict[RoleName, list[VirtualWorker]] = {
            role: [worker for worker in replay.workers if worker.info.role == role] for role in ROLES
        }
        self._leaving: list[VirtualWorker] = []
        self._flipping: list[VirtualWorker] = []
        self._worker_seconds = self._last_planned = 0.0
        self._decisions: list[tuple[float, str]] = []

    def run(self, traffic: list[Conversation]) -> Outcome:
        self._plan(traffic[-1].at)
        run = structs.replace(self._replay.run(traffic, stop_early=False), busy={})  # busy shares need fixed pools
        return Outcome(run, self._worker_seconds, self._decisions)

    def _plan(self, end: float) -> None:
        now, active = self._clock.now, self._replay.workers
        self._worker_seconds += (now - self._last_planned) * (sum(map(len, self._pools.values())) + len(self._leaving))
        self._last_planned = now
        if now >= end:
            return
        self._clock.at(min(end, now + self._settings.interval), lambda: self._plan(end))
        self._finish_drains()
        members = [
            PoolMember(worker.info.id, pool, worker.report(self._replay.backlog, worker in self._flipping))
            for pool, workers in self._pools.items()
            for worker in workers
            if worker in active
        ]
        decision = self._policy.decide(now, members, {pool: len(workers) for pool, workers in self._pools.items()})
        self._decisions += [(now, str(action)) for action in (*decision.flips, *decision.resizes)]
        for flip in decision.flips:
            worker = next(worker for worker in active if worker.info.id == flip.worker)
            worker.takes_jobs = False
            self._flipping.append(worker)
        for resize in decision.resizes:
            self._resize(resize.pool, resize.after)
        self._finish_drains()

    def _resize(self, pool: RoleName, size: int) -> None:
        workers = self._pools[pool]
        while len(workers) > size:
            worker = workers.pop()
            self._leaving.append(worker)
            worker.takes_jobs = False
        while len(workers) < size:
            workers.append(self._replay.new_worker(pool))
            self._start_later(workers[-1], workers)

    def _start_later(self, worker: VirtualWorker, pool: list[VirtualWorker]) -> None:
        def join() -> None:
            if worker in pool:
                self._replay.join(worker)

        self._clock.at(self._clock.now + self._settings.worker_start_seconds, join)

    def _finish_drains(self) -> None:
        """Removes the leaving workers that are empty, and switches the roles of the workers that are ready to flip."""
        for worker in [worker for worker in self._leaving if not worker.num_jobs]:
            self._leaving.remove(worker)
            for group in (self._replay.workers, self._flipping):
                if worker in group:
                    group.remove(worker)
        for worker in [each for each in self._flipping if each.info.role == "prefill" or not each.num_jobs]:
            self._flipping.remove(worker)
            worker.flip(takes_jobs=worker not in self._leaving)
