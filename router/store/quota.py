"""How much a store may hold, in all and for one tenant."""

from dataclasses import dataclass

from baton.router.errors import ApiError

RECORD_OVERHEAD, ENTRY_OVERHEAD = 512, 64
"""The bytes that a record and an entry of its log are charged beyond their data, for keys and indexes."""
OPEN_LOG_COPIES = 6
"""An unfinished record's log is charged this many times, since a response's end repeats all of its output."""
GRACE = 1.25
"""Work that is under way may go on until this many times the limit, so that it can usually finish."""


class StoreFull(ApiError):
    @property
    def headers(self) -> dict[str, str]:
        return {"x-should-retry": "false"}


def no_room(flag: str = "--store") -> StoreFull:
    message = f"The server's {flag} is full; delete stored responses or videos, or ask for nothing to be stored."
    return StoreFull(507, f"{message} Its operator can give it more room, within {flag}-max-mib.", code="store_full")


def share_used(flag: str = "--store") -> StoreFull:
    message = f"This tenant has used up its share of the server's {flag}; delete stored responses or videos, "
    return StoreFull(
        429, f"{message}wait for them to expire, or ask for nothing to be stored.", code="store_share_used"
    )


@dataclass(frozen=True)
class Quota:
    """A write is taken while the store is under its limit, so most refusals come before any work is done."""

    max_mib: int | None = None
    """Without one, the store works out its limit from the room that it has."""
    tenant_share: float = 1.0
    part: float = 1.0
    """The fraction of that limit which this store has."""

    def limit(self, default: float) -> float:
        return self.part * (default if self.max_mib is None else self.max_mib << 20)

    def refusal(self, limit: float, total: int, own: int, flag: str = "--store") -> StoreFull | None:
        """`own` is the tenant's part of the `total` bytes."""
        if total >= limit:
            return no_room(flag)
        return share_used(flag) if own >= self.tenant_share * limit else None


def limit_on_disk(used: int, free: int) -> float:
    """By default a store takes at most half of the room that it could, so it never fills its disk."""
    return (used + free) / 2
