"""Storage quotas: how much a store may hold in total, and for one tenant."""

from dataclasses import dataclass

from baton.router.errors import ApiError

RECORD_OVERHEAD, ENTRY_OVERHEAD = 512, 64
"""The bytes that a record and an entry of its log are charged beyond their data, for keys and indexes."""
OPEN_LOG_COPIES = 6
"""An unfinished record's log is charged this many times, since a response's last events repeat all its output."""
GRACE = 1.25
"""Work that is under way may go on until the store holds this many times its limit, so that it can usually finish."""


class StoreFull(ApiError):
    """The store, or the tenant's share of it, is full. Clients are told not to retry."""

    @property
    def headers(self) -> dict[str, str]:
        return {"x-should-retry": "false"}


def no_room(flag: str = "--store") -> StoreFull:
    message = f"The server's {flag} is full; delete something that is stored, or ask for nothing to be stored."
    return StoreFull(507, f"{message} Its operator can give it more room, within {flag}-max-mib.", code="store_full")


def share_used(flag: str = "--store") -> StoreFull:
    message = f"This tenant has used up its share of the server's {flag}; delete something that it has stored, "
    return StoreFull(
        429, f"{message}wait for that to expire, or ask for nothing to be stored.", code="store_share_used"
    )


@dataclass(frozen=True)
class Quota:
    """The limits of one store.

    A write of any size is accepted while usage is under the limit, so most refusals come before any work is done.
    """

    max_mib: int | None = None
    """The limit that the operator has set. With None, the store derives one from the space that it has."""
    tenant_share: float = 1.0
    """The fraction of this store's limit that one tenant may use."""
    part: float = 1.0
    """The fraction of the limit that this store gets. Those of video jobs and batches get less than all."""

    def limit(self, default: float) -> float:
        """Returns this store's limit in bytes. `default` is the limit in bytes if the operator has set none."""
        return self.part * (default if self.max_mib is None else self.max_mib << 20)

    def refusal(self, limit: float, total: int, tenant_bytes: int, flag: str = "--store") -> StoreFull | None:
        """Returns the error for a write, or None if there is room. `tenant_bytes` is the tenant's part of `total`."""
        if total >= limit:
            return no_room(flag)
        return share_used(flag) if tenant_bytes >= self.tenant_share * limit else None


def limit_on_disk(used: int, free: int) -> float:
    """Returns the default limit: half of the space that the store could take, so that it never fills its disk."""
    return (used + free) / 2
