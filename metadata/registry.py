"""The interface of the registry, through which routers find workers. It is never on a request's path."""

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
"""Where a router stores each kind of data, by the name of the flag that chooses it."""


class RegistryDown(Exception):
    """The registry cannot be reached or written to."""


class Registry(Protocol):
    """Holds an entry for each live worker, and a `ModelSpec` for each model whose spec was ever changed."""

    async def keep_listed(self, worker: WorkerInfo) -> NoReturn:
        """Keeps the worker registered until this is cancelled or the process dies."""

    async def watch(
        self, on_workers: Callable[[list[WorkerInfo]], None], on_specs: SpecsCallback | None = None
    ) -> NoReturn:
        """Calls `on_workers` with all the workers: at first, after every change, and perhaps in between.

        Each time, `on_specs` is first called with every model's spec.
        """

    async def propose(self, spec: ModelSpec) -> ModelSpec:
        """Stores the spec, unless the model's stored one has at least its number. Returns the spec that is stored."""

    async def meet_routers(
        self, own: Callable[[], StorageLocations], on_others: Callable[[list[StorageLocations]], None]
    ) -> NoReturn:
        """Publishes this router's storage locations, and keeps calling `on_others` with the other routers'."""


def spec_key(model: str) -> str:
    """Returns the key of a model's spec in a registry. It is stored, so it must never change."""
    return sha256(model.encode(errors="replace")).hexdigest()[:32]


class _AnyVersion(msgspec.Struct):
    """The part of an entry that no version of the protocol may change."""

    id: str
    protocol: int


class EntryCodec:
    """Encodes and decodes registry entries. An entry that cannot be used is skipped, with one warning."""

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
