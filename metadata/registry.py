"""What routers and workers need from a registry. It is never on a request's path."""

import logging
from collections.abc import Callable
from hashlib import sha256
from typing import NoReturn, Protocol

import msgspec

from baton.protocol.model_spec import ModelSpec
from baton.protocol.workers import PROTOCOL_VERSION, WorkerInfo

log = logging.getLogger(__name__)


SpecsCallback = Callable[[list[ModelSpec]], None]
StorageLocations = dict[str, str]
"""Where a router keeps each kind of data."""


class RegistryDown(Exception):
    pass


class Registry(Protocol):
    async def keep_listed(self, worker: WorkerInfo) -> NoReturn:
        """Lists the worker until this is cancelled or the process dies."""

    async def watch(self, listed: Callable[[list[WorkerInfo]], None], ordered: SpecsCallback | None = None) -> NoReturn:
        """Calls `listed` with all the workers: at first, after every change, and perhaps in between.

        Each time, `ordered` is first given every model's orders.
        """

    async def propose(self, spec: ModelSpec) -> ModelSpec:
        """Stores them, unless those of the model have that number or a higher one. Gives what is stored now."""

    async def meet_routers(
        self, own: Callable[[], StorageLocations], met: Callable[[list[StorageLocations]], None]
    ) -> NoReturn:
        """Shows this router's places to the others, and keeps calling `met` with theirs."""


def spec_key(model: str) -> str:
    return sha256(model.encode(errors="replace")).hexdigest()[:32]


class _AnyVersion(msgspec.Struct):
    """The part of an entry that no version of the protocol may change."""

    id: str
    protocol: int


class EntryCodec:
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
        self._report(name, problem)
        return None

    def decode_spec(self, name: str, entry: bytes) -> ModelSpec | None:
        try:
            return msgspec.json.decode(entry, type=ModelSpec)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            self._report(name, str(error))
            return None

    def _report(self, name: str, problem: str) -> None:
        if name not in self._reported:
            self._reported.add(name)
            log.warning("not using %r in the registry: %s", name, problem)
