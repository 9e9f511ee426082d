"""The processes that run one model together under tensor parallelism. Whoever starts them makes the connections.

Rank 0, the leader, is the worker. The followers only repeat its steps and its copies of KV, each on its own slice.
"""

from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

import msgspec
import torch

T = TypeVar("T")


class Pipe(Protocol):
    def send_bytes(self, data: bytes, /) -> None: ...

    def recv_bytes(self) -> bytes: ...


@dataclass(frozen=True)
class Lane:
    """What one thread of each rank shares with the same thread of the others."""

    group: Any = None
    """A `torch.distributed` back end."""
    pipes: list[Pipe] = field(default_factory=list)
    """The leader has one to each follower, and a follower one to the leader."""

    def tell(self, message: object) -> None:
        data = msgspec.msgpack.encode(message)
        for pipe in self.pipes:
            pipe.send_bytes(data)

    def hear(self, kind: type[T], source: int = 0) -> T:
        return msgspec.msgpack.decode(self.pipes[source].recv_bytes(), type=kind)

    def broadcast(self, tensor: torch.Tensor) -> None:
        self.group.broadcast(tensor, 0).wait()

    def gather(self, tensor: torch.Tensor) -> list[torch.Tensor]:
        """Every rank's tensor, on every rank."""
        parts = list(tensor.new_empty(self.group.size(), *tensor.shape))
        self.group.allgather(parts, tensor.contiguous()).wait()
        return parts

    def add_sum(self, total: torch.Tensor, part: torch.Tensor) -> None:
        """Adds every rank's part."""
        if part.is_cpu and self.group.size() > 2:  # Gloo's order of adding would depend on a row's place in the batch
            parts = self.gather(part)
        else:
            parts = [part]
            self.group.allreduce(parts).wait()
        for each in parts:
            total += each


@dataclass(frozen=True)
class Team:
    rank: int = 0
    size: int = 1
    steps: Lane = field(default_factory=Lane)
    copies: Lane = field(default_factory=Lane)

    def share(self, value: T, kind: type[T]) -> list[T]:
        """Every rank's value, on every rank. Only for start-up."""
        if self.rank:
            self.steps.tell(value)
            return self.steps.hear(list[kind])  # type: ignore[valid-type]
        values = [value, *(self.steps.hear(kind, follower) for follower in range(self.size - 1))]
        self.steps.tell(values)
        return values
