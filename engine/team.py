"""The processes that run one model together under tensor parallelism. Whoever starts them makes the connections.

Rank 0, the leader, is the worker. The followers only repeat its steps and its copies of KV, each on its own slice.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

import msgspec
import torch

from protocol.orders import Source

T = TypeVar("T")


class Pipe(Protocol):
    def send_bytes(self, data: bytes, /) -> None: ...

    def recv_bytes(self) -> bytes: ...


class RunStep(msgspec.Struct, tag=True):
    columns: list[bytearray]
    """Those of a `StepInput`, without the tokens."""
    runs: list[tuple[int, int, str]]
    copies: list[tuple[int, int]]


class Hold(msgspec.Struct, tag=True):
    source: Source | None
    has_kv: bool


class ChangeAdapter(msgspec.Struct, tag=True):
    digest: str
    folder: str | None
    """None drops it."""


class CopyBlocks(msgspec.Struct, tag=True):
    blocks: list[int]
    writes: bool


Order = RunStep | CopyBlocks | Hold | ChangeAdapter


@dataclass(frozen=True)
class Group:
    backend: Any = None
    """From `torch.distributed`."""

    def broadcast(self, tensor: torch.Tensor) -> None:
        self.backend.broadcast(tensor, 0).wait()

    def gather(self, tensor: torch.Tensor) -> list[torch.Tensor]:
        """Every rank's tensor, on every rank."""
        parts = list(tensor.new_empty(self.backend.size(), *tensor.shape))
        self.backend.allgather(parts, tensor.contiguous()).wait()
        return parts

    def add_sum(self, total: torch.Tensor, part: torch.Tensor) -> None:
        """Adds every rank's part."""
        if part.is_cpu and self.backend.size() > 2:  # Gloo's order of adding would depend on a row's place in the batch
            parts = self.gather(part)
        else:
            parts = [part]
            self.backend.allreduce(parts).wait()
        for each in parts:
            total += each


@dataclass(frozen=True)
class Team:
    rank: int = 0
    size: int = 1
    pipes: list[Pipe] = field(default_factory=list)
    """The leader has one to each follower, and a follower one to the leader."""
    steps: Group = field(default_factory=Group)
    copies: Group = field(default_factory=Group)
    """A group of their own lets copies run beside a step."""
    _turn: threading.Lock = field(default_factory=threading.Lock)

    @contextmanager
    def ordering(self, order: Order) -> Iterator[None]:
        """The leader launches its part inside this. Two NCCL groups deadlock unless all ranks launch in one order."""
        with self._turn:
            self.tell(order)
            yield

    def tell(self, message: object) -> None:
        data = msgspec.msgpack.encode(message)
        for pipe in self.pipes:
            pipe.send_bytes(data)

    def hear(self, kind: Any) -> list[Any]:
        """One message from each pipe."""
        return [msgspec.msgpack.decode(pipe.recv_bytes(), type=kind) for pipe in self.pipes]

    def share(self, value: T, kind: type[T]) -> list[T]:
        """Every rank's value, on every rank. Only while nothing else runs."""
        if self.rank:
            self.tell(value)
            return list(self.hear(list[kind])[0])  # type: ignore[valid-type]
        values = [value, *self.hear(kind)]
        self.tell(values)
        return values
