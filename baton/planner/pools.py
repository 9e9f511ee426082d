"""The planner's interface to whatever starts and stops workers, such as Kubernetes or `baton serve`."""

from typing import Protocol

from baton.protocol.workers import RoleName


class PoolError(Exception):
    """A pool could not be read or changed this time. The message is logged, so it must hold no secret."""


class Pools(Protocol):
    async def size(self, pool: RoleName) -> int | None:
        """Returns the number of replicas that the pool is set to, started or not, or None if that is unknown."""

    async def resize(self, model: str, pool: RoleName, size: int, reason: str) -> None:
        """Sets the pool's number of replicas. Surplus workers get SIGTERM, and so drain."""


class MetricsOnlyPools:
    """Pools that an HPA or KEDA scales from the planner's metrics, so that the planner itself calls nothing."""

    async def size(self, pool: RoleName) -> int | None:
        return None

    async def resize(self, model: str, pool: RoleName, size: int, reason: str) -> None:
        return None
