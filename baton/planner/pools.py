"""What the planner needs of whatever starts and stops workers."""

from typing import Protocol

from baton.protocol.workers import RoleName


class PoolError(Exception):
    """It could not be done this time. The message holds no secret."""


class Pools(Protocol):
    async def size(self, pool: RoleName) -> int | None:
        """How many workers it is meant to have now, started or not; None if it cannot tell."""

    async def resize(self, model: str, pool: RoleName, size: int, reason: str) -> None:
        """Workers that have to go get SIGTERM, and so drain."""


class MetricsOnlyPools:
    """An HPA or KEDA follows the planner's metrics, so there is nothing to ask and nobody to tell."""

    async def size(self, pool: RoleName) -> int | None:
        return None

    async def resize(self, model: str, pool: RoleName, size: int, reason: str) -> None:
        return None
