"""The ZeroMQ transport: one connection for each pair of workers, and a receipt for each segment."""

import asyncio
from collections.abc import Callable
from itertools import count

from msgspec import Struct

from kv_transfer.interface import Outcome, Segment, Sink
from protocol.channel import Connection, Endpoint, Guard, Listener

RECEIPT_SECONDS = 10.0
"""The backstop for a receiver that is connected but takes nothing."""
_HEADER_BYTES = 1 << 16


class Parcel(Struct, frozen=True):
    number: int
    segment: Segment


class Receipt(Struct, frozen=True):
    number: int
    refusal: str | None


class _Receiver:
    """A worker that this one sends to."""

    def __init__(self, address: str, guard: Guard, forget: Callable[[], object]) -> None:
        self._address = address
        self._forget = forget
        self._numbers = count()
        self._outcomes: dict[int, Outcome] = {}
        self._deadline: asyncio.TimerHandle | None = None
        self._connection: Connection[Receipt, Parcel] = Connection(
            address, guard, Receipt, self._confirm, lambda: self.close("was lost")
        )

    def send(self, segment: Segment, payload: memoryview, outcome: Outcome) -> None:
        number = next(self._numbers)
        self._outcomes[number] = outcome
        self._connection.send(Parcel(number, segment), payload)
        if len(self._outcomes) == 1:
            self._reset_deadline()

    def _confirm(self, receipt: Receipt) -> None:
        outcome = self._outcomes.pop(receipt.number, None)
        self._reset_deadline()
        if outcome:
            outcome(receipt.refusal)

    def _reset_deadline(self) -> None:
        if self._deadline:
            self._deadline.cancel()
        if self._outcomes:
            self._deadline = asyncio.get_running_loop().call_later(RECEIPT_SECONDS, self.close, "took no data")

    def close(self, what_happened: str) -> None:
        self._connection.close()
        self._forget()
        outcomes, self._outcomes = self._outcomes, {}
        self._reset_deadline()
        for outcome in outcomes.values():
            outcome(f"the connection to {self._address} {what_happened}")


class ZmqTransport:
    def __init__(self, endpoint: Endpoint, guard: Guard, max_payload: int, sink: Sink) -> None:
        self._guard = guard
        self._sink = sink
        self._listener: Listener[Parcel, Receipt] = Listener(
            endpoint, guard, Parcel, max_payload + _HEADER_BYTES, self._receive
        )
        self._receivers: dict[str, _Receiver] = {}
        self.address = self._listener.address

    @property
    def disconnects(self) -> int:
        return self._listener.disconnects

    def _receive(self, peer: bytes, parcel: Parcel, payload: memoryview) -> None:
        self._listener.send(peer, Receipt(parcel.number, self._sink(parcel.segment, payload)))

    def send(self, address: str, segment: Segment, payload: memoryview, outcome: Outcome) -> None:
        if address not in self._receivers:
            self._receivers[address] = _Receiver(address, self._guard, lambda: self._receivers.pop(address))
        self._receivers[address].send(segment, payload, outcome)

    def close(self) -> None:
        self._listener.close()
        for receiver in list(self._receivers.values()):
            receiver.close("was closed")
