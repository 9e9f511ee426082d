"""What routers and workers need from a registry. It is never on a request's path."""

import logging
from collections.abc import Callable
from typing import NoReturn, Protocol

import msgspec

from protocol.workers import PROTOCOL_VERSION, WorkerInfo

log = logging.getLogger(__name__)


class Registry(Protocol):
    async def keep_listed(self, worker: WorkerInfo) -> NoReturn:
        """Lists the worker until this is cancelled or the process dies."""

    async def watch(self, listed: Callable[[list[WorkerInfo]], None]) -> NoReturn:
        """Calls `listed` with all the workers: at first, after every change, and perhaps in between."""


class _AnyVersion(msgspec.Struct):
    """The part of an entry that no version of the protocol may change."""

    id: str
    protocol: int


class Entries:
    """Reads entries, and says once of each why it cannot be used."""

    encode = staticmethod(msgspec.json.encode)

    def __init__(self) -> None:
        self._reported: set[str] = set()

    def decode(self, name: str, entry: bytes) -> WorkerInfo | None:
        try:
            peer = msgspec.json.decode(entry, type=_AnyVersion)
            if peer.protocol == PROTOCOL_VERSION:
                return msgspec.json.decode(entry, type=WorkerInfo)
            problem = f"worker {peer.id!r} speaks protocol version {peer.protocol}, and this process {PROTOCOL_VERSION}"
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            problem = str(error)
        if name not in self._reported:
            self._reported.add(name)
            log.warning("not using %r in the registry: %s", name, problem)
        return None
