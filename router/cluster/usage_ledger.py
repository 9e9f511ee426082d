"""Counts the running requests and recent tokens of each tenant that has a rate limit, over all routers.

Routers have no connections to each other, so each sends its own figures to a few workers, which relay them. A report
holds totals and not changes, so one that is lost or comes twice does no harm, and a new router catches up in a second.
"""

import asyncio
import secrets
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count

from baton.protocol.messages import TenantUsage, UsageReport

WINDOW_SECONDS = 60.0
SLOT_SECONDS = 1.0
"""Tokens that are spent within this time of each other are counted together."""
MIN_REPORT_SECONDS = 0.01
REFRESH_SECONDS = 1.0
LOST_SECONDS = 3.0
"""After this long without a report, a router's requests no longer count. Its tokens do, until they are a minute old."""


@dataclass
class Slot:
    time: float
    tokens: int


@dataclass
class _Usage:
    running: int = 0
    slots: deque[Slot] = field(default_factory=deque)
    number: int = -1
    heard_at: float = 0.0
    """The number and the time of the report that another router's figures come from."""

    def is_active(self, now: float) -> bool:
        while self.slots and self.slots[0].time <= now - WINDOW_SECONDS:
            self.slots.popleft()
        return bool(self.running or self.slots)


class UsageLedger:
    def __init__(self, broadcast: Callable[[UsageReport], None]) -> None:
        self.changed = asyncio.Event()
        """It wakes those who wait whenever another router's report comes."""
        self._broadcast = broadcast
        self._id = secrets.token_hex(8)
        self._numbers = count()
        self._own: defaultdict[str, _Usage] = defaultdict(_Usage)
        self._others: dict[str, dict[str, _Usage]] = {}
        """By tenant, and then by router."""
        self._unreported: set[str] = set()
        self._reported_at = 0.0

    def running(self, tenant: str) -> tuple[int, int]:
        """Returns how many requests the tenant has on this router, and how many on others."""
        own, cutoff = self._own.get(tenant), time.monotonic() - LOST_SECONDS
        others = (usage.running for usage in self._others.get(tenant, {}).values() if usage.heard_at > cutoff)
        return own.running if own else 0, sum(others)

    def recent_tokens(self, tenant: str) -> list[tuple[float, int]]:
        """Returns the tokens of the last minute, as pairs of the seconds until they expire and a count, in order."""
        usages, start = [self._own[tenant], *self._others.get(tenant, {}).values()], time.monotonic() - WINDOW_SECONDS
        return sorted((slot.time - start, slot.tokens) for each in usages for slot in each.slots if slot.time > start)

    @contextmanager
    def counted(self, tenant: str) -> Iterator[None]:
        self._own[tenant].running += 1
        self._report_soon(tenant)
        try:
            yield
        finally:
            self._own[tenant].running -= 1
            self._report_soon(tenant)

    def spend(self, tenant: str, tokens: int, slot: Slot | None = None) -> Slot:
        """Counts tokens, and returns the slot that has them. Negative tokens in that `slot` are a refund."""
        if slot is None:
            slots, now = self._own[tenant].slots, time.monotonic()
            if not slots or slots[-1].time <= now - SLOT_SECONDS:
                slots.append(Slot(now, 0))
            slot = slots[-1]
        slot.tokens += tokens
        self._report_soon(tenant)
        return slot

    def _report_soon(self, tenant: str) -> None:
        if not self._unreported:
            delay = self._reported_at + MIN_REPORT_SECONDS - time.monotonic()
            asyncio.get_running_loop().call_later(max(0.0, delay), self._report)
        self._unreported.add(tenant)

    def _report(self) -> None:
        now = self._reported_at = time.monotonic()
        usages, self._unreported = {tenant: self._own[tenant] for tenant in self._unreported}, set()
        tenants = [
            TenantUsage(tenant, usage.running, [(now - slot.time, slot.tokens) for slot in usage.slots])
            for tenant, usage in usages.items()
        ]
        self._broadcast(UsageReport(self._id, next(self._numbers), tenants))

    def on_report(self, report: UsageReport) -> None:
        if report.router == self._id:
            return
        now = time.monotonic()
        for each in report.tenants:
            by_router = self._others.setdefault(each.tenant, {})
            if report.number > by_router.get(report.router, _Usage()).number:
                slots = deque(Slot(now - age, tokens) for age, tokens in each.tokens)
                by_router[report.router] = _Usage(each.running, slots, report.number, now)
        self.changed.set()
        self.changed.clear()

    async def run(self) -> None:
        """Repeats the figures of every active tenant, and forgets what no longer counts."""
        while True:
            await asyncio.sleep(REFRESH_SECONDS)
            now = time.monotonic()
            for tenant, usage in list(self._own.items()):
                if usage.is_active(now):
                    self._report_soon(tenant)
                else:
                    del self._own[tenant]
            for tenant, by_router in list(self._others.items()):
                self._others[tenant] = {
                    id_: each for id_, each in by_router.items() if each.heard_at > now - WINDOW_SECONDS
                }
                if not self._others[tenant]:
                    del self._others[tenant]
