"""How much of a router's memory one tenant's large requests may hold. Beyond that, they wait for each other."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from baton.router.errors import ApiError

SMALL_BYTES = 256 << 10
"""A request that holds less is not counted, and never waits."""
COPIES_OF_A_BODY = 3
"""A body is held as bytes, as decoded text, and as the prompt that is made from it."""
_HEADROOM = 1.25
"""A request that has begun may pass the limit by this much, so that newcomers do not take what it needs to finish."""


def bytes_for_objects(piece: bytes) -> int:
    """Estimates the memory that the items and objects in a piece of a JSON body take once they are parsed."""
    return 40 * piece.count(b",") + 500 * piece.count(b"{")


class _Tenant:
    def __init__(self) -> None:
        self.held: dict[MemoryAccount, int] = {}
        """The bytes that each large request holds, with the oldest request first."""
        self.total = 0
        self.waiting: set[MemoryAccount] = set()
        self.changed = asyncio.Event()

    def notify(self) -> None:
        self.changed.set()
        self.changed.clear()


class TenantMemory:
    def __init__(self, max_bytes: int, timeout: float) -> None:
        self.max_bytes = max_bytes
        self.timeout = timeout
        self.tenants: dict[str, _Tenant] = {}

    @contextmanager
    def account(self, name: str) -> Iterator["MemoryAccount"]:
        account = MemoryAccount(self, name)
        try:
            yield account
        finally:
            if (tenant := self.tenants.get(name)) and account in tenant.held:
                tenant.total -= tenant.held.pop(account)
                tenant.notify()
                if not tenant.held:
                    del self.tenants[name]


class MemoryAccount:
    """The memory that one request holds."""

    def __init__(self, memory: TenantMemory, name: str) -> None:
        self._memory = memory
        self._name = name
        self._bytes = self._answer_bytes = 0

    async def reserve(self, size: int) -> None:
        """Waits while the tenant is over its limit. If all its requests wait, the oldest goes on."""
        if not size or (tenant := self._tenant_once_large(size)) is None:
            return
        most = self._memory.max_bytes * (_HEADROOM if tenant.held[self] else 1)
        tenant.waiting.add(self)
        if len(tenant.waiting) == len(tenant.held):
            tenant.notify()
        try:
            async with asyncio.timeout(self._memory.timeout):
                while tenant.total and tenant.total + size > most:
                    if len(tenant.waiting) == len(tenant.held) and next(iter(tenant.held)) is self:
                        break
                    await tenant.changed.wait()
        except TimeoutError:
            raise _over_limit() from None
        finally:
            tenant.waiting.discard(self)
        self._count(tenant)

    def take(self, size: int) -> None:
        """Charges output, which cannot wait. Once the tenant is at twice its limit, its largest request fails."""
        self._answer_bytes += size
        if tenant := self._tenant_once_large(size):
            self._count(tenant)
            is_over = tenant.total > 2 * self._memory.max_bytes and self._answer_bytes > SMALL_BYTES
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
