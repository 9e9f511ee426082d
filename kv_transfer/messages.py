"""The messages between the worker that sends KV and the one that receives it."""

from msgspec import Struct

from baton.kv_transfer.interface import Segment


class InlineSegment(Struct, frozen=True, tag=True):
    number: int
    segment: Segment
    through_group: bool = False
    """Otherwise the payload is the next frame.

    Such a parcel is sent only once its payload has gone: a receiver cannot tell an aborted send from a whole one.
    """


class GroupSegment(Struct, frozen=True, tag=True):
    """Announces a payload on the pair's group."""

    size: int


class ProposeGroup(Struct, frozen=True, tag=True):
    """Asks for a `torch.distributed` group. The answer is `GroupAddress` or `NoGroup`."""

    device: str


class SegmentAck(Struct, frozen=True, tag=True):
    number: int
    refusal: str | None


class GroupAddress(Struct, frozen=True, tag=True):
    port: int
    prefix: str
    """Random, so that only the sender knows where in the store to look."""


class NoGroup(Struct, frozen=True, tag=True):
    """The receiver will not form a group, or has given up the one it had."""

    reason: str


class Ping(Struct, frozen=True, tag=True):
    """A receiver learns that a sender is gone when this cannot be sent."""


ToReceiver = InlineSegment | GroupSegment | ProposeGroup
ToSender = SegmentAck | GroupAddress | NoGroup | Ping
