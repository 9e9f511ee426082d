"""How much of a router's memory one tenant's large requests may hold. Beyond that, they wait for each other."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from baton.router.errors import ApiError

SMALL_BYTES = 256 << 10
"""A request that holds less is not counted, and never waits."""
COPIES_OF_A_BODY = 3
"""As bytes, as text, and as what is made of that."""
_HEADROOM = 1.25
"""A request that has begun may pass the limit by this much, so that newcomers do not take what it needs to finish."""


def bytes_for_objects(piece: bytes) -> int:
    """About what the items and objects in part of a JSON body take once they have been parsed."""
    return 40 * piece.count(b",") + 500 * piece.count(b"{")


class _Tenant:
    def __init__(self) -> None:
        self.held: dict[MemoryAccount, int] = {}
        """With the oldest first."""
        self.total = 0
        self.waiting: set[MemoryAccount] = set()
        self.news = asyncio.Event()

    def tell(self) -> None:
        self.news.set()
        self.news.clear()


class TenantMemory:
    def __init__(self, most_bytes: int, patience: float) -> None:
        self.most_bytes = most_bytes
        self.patience = patience
        self.tenants: dict[str, _Tenant] = {}

    @contextmanager
    def account(self, name: str) -> Iterator["MemoryAccount"]:
        account = MemoryAccount(self, name)
        try:
            yield account
        finally:
            if (tenant := self.tenants.get(name)) and account in tenant.held:
                tenant.total -= tenant.held.pop(account)
                tenant.tell()
                if not tenant.held:
                    del self.tenants[name]


class MemoryAccount:
    """One request's part."""

    def __init__(self, memory: TenantMemory, name: str) -> None:
        self._memory = memory
        self._name = name
        self._bytes = self._answer_bytes = 0

    async def reserve(self, size: int) -> None:
        """Waits while the tenant is over its limit. If all its requests wait, the oldest goes on."""
        if not size or (tenant := self._tenant_once_large(size)) is None:
            return
        most = self._memory.most_bytes * (_HEADROOM if tenant.held[self] else 1)
        tenant.waiting.add(self)
        if len(tenant.waiting) == len(tenant.held):
            tenant.tell()
        try:
            async with asyncio.timeout(self._memory.patience):
                while tenant.total and tenant.total + size > most:
                    if len(tenant.waiting) == len(tenant.held) and next(iter(tenant.held)) is self:
                        break
                    await tenant.news.wait()
        except TimeoutError:
            raise _over_limit() from None
        finally:
            tenant.waiting.discard(self)
        self._count(tenant)

    def take(self, size: int) -> None:
        """For an answer that is already coming, and so cannot wait. At twice the limit, the largest is ended."""
        self._answer_bytes += size
        if tenant := self._tenant_once_large(size):
            self._count(tenant)
            is_over = tenant.total > 2 * self._memory.most_bytes and self._answer_bytes > SMALL_BYTES
            if is_over and self._bytes == max(tenant.held.values()):
                raise _over_limit()

    def _tenant_once_large(self, size: int) -> _Tenant | None:
        self._bytes += size
        if self._bytes < SMALL_BYTES:
            return None
        tenant = self._memory.tenants.setdefault(self._name, _Tenant())
        tenant.held.setdefault(self, 0)
        return tenant

    def _count(self, tenant: _Tenant) -> None:
        tenant.total += self._bytes - tenant.held[self]
        tenant.held[self] = self._bytes


def _over_limit() -> ApiError:
    message = "This tenant's large requests hold too much of the router's memory; send fewer at once, or stream."
    return ApiError(429, message, code="too_many_requests")
