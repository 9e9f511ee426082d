"""What routers and workers need from a registry. It is never on a request's path."""

from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager
from typing import Protocol

from protocol.workers import WorkerInfo


class Registry(Protocol):
    def registered(self, worker: WorkerInfo) -> AbstractAsyncContextManager[None]:
        """Lists the worker until the block is left or the process dies."""

    def watch(self) -> AsyncIterator[list[WorkerInfo]]:
        """The whole list of workers, at first and whenever it changes."""
