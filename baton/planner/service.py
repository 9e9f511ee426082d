"""The planner's control loop: it reads the workers' load, decides, scales the pools, and logs its reasons."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import AsyncExitStack, closing

from prometheus_client import CollectorRegistry, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from baton.metadata.registry import Registry
from baton.planner.policy import Decision, ScalingPolicy, Sizes
from baton.planner.pools import PoolError, Pools
from baton.planner.settings import ActionSettings, PlannerSettings
from baton.planner.worker_watch import WorkerWatch
from baton.protocol.channel import SocketGuard
from baton.protocol.settings import Targets
from baton.protocol.workers import ROLES
from baton.runtime.probes import serve_probes
from baton.runtime.shutdown import while_running

log = logging.getLogger(__name__)


class Planner(Collector):
    def __init__(self, settings: PlannerSettings, targets: Targets, actions: ActionSettings, pools: Pools) -> None:
        self._settings = settings
        self._actions = actions
        self._pools = pools
        self._policy = ScalingPolicy(settings, targets)
        self._model = ""
        self._sizes: Sizes = {}
        self._holding: str | None = None
        self._last_logged: object = None
        self._counts = Counter(dict.fromkeys(["up", "down", "flip", "failed"], 0))

    async def run(self, registry: Registry, guard: SocketGuard) -> None:
        async with AsyncExitStack() as stack:
            watch = stack.enter_context(closing(WorkerWatch(guard, self._actions.served_model_name)))
            if port := self._actions.health_port:
                metrics = CollectorRegistry()
                metrics.register(self)
                probes = serve_probes(self._actions.bind_host, port, lambda: "ok", {"/live": ("ok",)}, metrics)
                await stack.enter_async_context(probes)
            log.info("planning%s", ", as a dry run" if self._settings.dry_run else "")
            await while_running(registry.watch(watch.listed), self._plan_forever(watch))

    async def _plan_forever(self, watch: WorkerWatch) -> None:
        while True:
            await asyncio.sleep(self._settings.interval)
            decision, self._model = await self._decide(watch), watch.model or ""
            if decision.holding != self._holding:
                self._holding = decision.holding
                log.info("%s", f"holding still: {self._holding}" if self._holding else "the figures are fresh")
            try:
                await self._act(decision, watch)
            except PoolError as error:
                self._counts["failed"] += 1
                log.warning("%s; deciding again in %g s", error, self._settings.interval)

    async def _decide(self, watch: WorkerWatch) -> Decision:
        if watch.model is None and watch.models:
            return self._policy.hold("the cluster has several models; give --served-model-name")
        try:
            known = {pool: size for pool in ROLES if (size := await self._pools.size(pool)) is not None}
        except PoolError as error:
            return self._policy.hold(str(error))
        members = watch.members()
        if watch.is_paused:
            return self._policy.hold("workers are changing their weights, or have released their memory")
        seen = {pool: sum(member.pool == pool for member in members) for pool in ROLES}
        sizes = seen | ({} if self._settings.dry_run else self._sizes) | known
        decision = self._policy.decide(time.monotonic(), members, sizes)
        if not decision.holding:  # while it holds, the planner may have connected to only some of the workers
            self._sizes = sizes
        return decision

    async def _act(self, decision: Decision, watch: WorkerWatch) -> None:
        if self._settings.dry_run:
            summary = [flip.role for flip in decision.flips], [resize[:3] for resize in decision.resizes]
            if any(summary) and summary != self._last_logged:
                self._last_logged = summary
                for action in (*decision.flips, *decision.resizes):
                    log.info("would %s", action)
            return
        for flip in decision.flips:
            log.info("%s", flip)
        for refusal in await asyncio.gather(*(watch.flip(flip.worker, flip.role) for flip in decision.flips)):
            if refusal:
                self._policy.refused(time.monotonic())
                raise PoolError(f"a worker has not flipped: {refusal}")
            self._counts["flip"] += 1
        for resize in decision.resizes:
            log.info("%s", resize)
            await self._pools.resize(self._model, resize.pool, resize.after, resize.reason)
            self._sizes[resize.pool] = resize.after
            self._counts["up" if resize.after > resize.before else "down"] += 1

    def collect(self) -> Iterator[Metric]:
        def gauge(name: str, description: str, *labels: str) -> GaugeMetricFamily:
            return GaugeMetricFamily(f"baton_planner_{name}", description, labels=["model", *labels])

        wanted = gauge("wanted_replicas", "The size that each pool should have", "pool", "deployment")
        for pool, size in self._sizes.items():
            wanted.add_metric([self._model, pool, self._actions.deployment(pool)], size)
        needed = gauge("needed_workers", "The workers that each role needs, before bounds and cool-downs", "role")
        for role, need in self._policy.needs.items():
            needed.add_metric([self._model, role], need.workers)
        holding = gauge("holding", "1 while the planner lacks the figures to decide")
        holding.add_metric([self._model], bool(self._holding))
        actions = CounterMetricFamily("baton_planner_actions", "The planner's actions", labels=["model", "action"])
        for action, count in self._counts.items():
            actions.add_metric([self._model, action], count)
        yield from (wanted, needed, holding, actions)
