"""Detects that a cluster's routers each store their data in a state directory of their own.

Whatever one of them stored would be missing at the others, so they refuse to use such a store at all.
"""

import logging
import socket
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from baton.metadata.registry import Registry, StorageLocations
from baton.router.errors import ApiError
from baton.router.store.interface import StoreDown

log = logging.getLogger(__name__)

_REMEDIES = {
    "--store": "the same --store, such as redis://host:6379",
    "--media-store": "the same --media-store, such as s3://bucket/baton or a shared folder",
}


class NotShared(StoreDown):
    """The routers do not share this store. The message says which flag to give them."""

    def __init__(self, flag: str) -> None:
        message = f"This cluster's routers do not share what they store; start them all with {_REMEDIES[flag]}."
        ApiError.__init__(self, 503, message, code="store_not_shared")


def place_of(folder: Path) -> str:
    """Identifies a folder. Two processes, even in containers, agree only if it is the same folder on the same host."""
    host = socket.gethostname()
    with suppress(OSError):
        host = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    with suppress(OSError):
        status = folder.stat()
        return f"{host} {status.st_dev} {status.st_ino}"
    return f"{host} {folder}"


class SharedStoreCheck:
    """Compares this router's storage locations with those that the other routers publish in the registry.

    `locations` gives this router's, by flag. Only the `unset_flags`, which the operator left at their defaults, are
    compared.
    """

    def __init__(self, locations: Callable[[], StorageLocations], unset_flags: set[str]) -> None:
        self._locations = locations
        self._unset_flags = unset_flags
        self._unshared: set[str] = set()

    def require(self, flag: str) -> None:
        """Raises `NotShared` if another router keeps this flag's data somewhere else."""
        if flag in self._unshared:
            raise NotShared(flag)

    async def watch(self, registry: Registry, is_leaving: Callable[[], bool]) -> NoReturn:
        """Keeps comparing. A router that is shutting down publishes nothing, so as not to block its successor."""
        await registry.meet_routers(lambda: {} if is_leaving() else self._locations(), self._compare)

    def _compare(self, others: list[StorageLocations]) -> None:
        own = self._locations()
        unshared = {flag for flag in self._unset_flags for other in others if other.get(flag, own[flag]) != own[flag]}
        for flag in unshared - self._unshared:
            log.warning("another router does not share this one's %s, so requests that need it are refused", flag)
        self._unshared = unshared
