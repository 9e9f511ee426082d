"""The processes that run one model together under tensor parallelism. Whoever starts them makes the connections.

Rank 0, the leader, is the worker. The followers only repeat its steps and its copies of KV, each on its own slice.
"""

import mmap
import os
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

import msgspec
import torch

from baton.protocol.model_spec import WeightSource

T = TypeVar("T")


class Pipe(Protocol):
    def send_bytes(self, data: bytes, /) -> None: ...

    def recv_bytes(self) -> bytes: ...


class RunStep(msgspec.Struct, tag=True):
    columns: list[bytearray]
    """Those of a `StepInput`, without the tokens."""
    runs: list[tuple[int, int, str]]
    copies: list[tuple[int, int]]


class SetWeights(msgspec.Struct, tag=True):
    source: WeightSource | None
    has_kv: bool


class ChangeAdapter(msgspec.Struct, tag=True):
    digest: str
    folder: str | None
    """None drops it."""


RankCommand = RunStep | SetWeights | ChangeAdapter


@dataclass(frozen=True)
class ControlPipes:
    """The leader has one to each follower, and a follower one to the leader. They are for one thread at a time."""

    ends: tuple[Pipe, ...] = ()

    def send(self, message: object) -> None:
        data = msgspec.msgpack.encode(message)
        for pipe in self.ends:
            pipe.send_bytes(data)

    def recv(self, kind: Any) -> list[Any]:
        """One message from each pipe."""
        return [msgspec.msgpack.decode(pipe.recv_bytes(), type=kind) for pipe in self.ends]


@dataclass(frozen=True)
class Collectives:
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
class TPGroup:
    rank: int = 0
    size: int = 1
    control: ControlPipes = field(default_factory=ControlPipes)
    steps: Collectives = field(default_factory=Collectives)
    copies: ControlPipes = field(default_factory=ControlPipes)
    """Pipes of their own let copies of KV run beside a step."""
    shared_file: int = -1
    """The descriptor of a file in memory that all the ranks have open."""

    def share(self, value: T, kind: type[T]) -> list[T]:
        """Every rank's value, on every rank. Only while nothing else runs."""
        if self.rank:
            self.control.send(value)
            return list(self.control.recv(list[kind])[0])  # type: ignore[valid-type]
        values = [value, *self.control.recv(kind)]
        self.control.send(values)
        return values

    def map_shared_memory(self, size: int) -> torch.Tensor:
        """Every rank asks for the same size."""
        os.ftruncate(self.shared_file, size)
        return torch.frombuffer(mmap.mmap(self.shared_file, size), dtype=torch.uint8)
