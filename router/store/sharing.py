"""Notices when a cluster's routers each keep their data in a state directory of their own.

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

_CURES = {
    "--store": "the same --store, such as redis://host:6379",
    "--media-store": "the same --media-store, such as s3://bucket/baton or a shared folder",
}


class NotShared(StoreDown):
    def __init__(self, flag: str) -> None:
        message = f"This cluster's routers do not share what they store; start them all with {_CURES[flag]}."
        ApiError.__init__(self, 503, message, code="store_not_shared")


def place_of(folder: Path) -> str:
    """It is the same for two processes, even in two containers, only if they have the same folder on the same host."""
    host = socket.gethostname()
    with suppress(OSError):
        host = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    with suppress(OSError):
        status = folder.stat()
        return f"{host} {status.st_dev} {status.st_ino}"
    return f"{host} {folder}"


class SharedStoreCheck:
    """`places` says where this router keeps what each flag stands for, and `defaults` are the flags that it lacks."""

    def __init__(self, places: Callable[[], StorageLocations], defaults: set[str]) -> None:
        self._places, self._defaults = places, defaults
        self._apart: set[str] = set()

    def require(self, flag: str) -> None:
        if flag in self._apart:
            raise NotShared(flag)

    async def watch(self, registry: Registry, is_leaving: Callable[[], bool]) -> NoReturn:
        """A router that is leaving takes no new requests, so it no longer stands in its successor's way."""
        await registry.meet_routers(lambda: {} if is_leaving() else self._places(), self._met)

    def _met(self, others: list[StorageLocations]) -> None:
        own = self._places()
        apart = {flag for flag in self._defaults for other in others if other.get(flag, own[flag]) != own[flag]}
        for flag in apart - self._apart:
            log.warning("another router does not share this one's %s, so requests that need it are refused", flag)
        self._apart = apart
