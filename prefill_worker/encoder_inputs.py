"""Gets the embeddings of a job's pictures, once it is clear that this worker has to compute their tokens.

It asks the job's router, which has an encode worker send them, or says that there is none. The job is not stepped
meanwhile, and everything else is.
"""

import asyncio
import secrets
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from baton.engine.core.sequence import Sequence
from baton.kv_transfer.interface import AckCallback as Receipt
from baton.kv_transfer.interface import Payload, Segment
from baton.protocol.media import EncodeItem, InvalidTask, TaskResult
from baton.protocol.messages import TICKET_GONE, EmbeddingsNeeded, Event
from baton.runtime.startup import first_line
from baton.worker.task_runner import TaskRunner


@dataclass
class _PendingItem:
    sequence: Sequence
    index: int
    parts: list[bytes] = field(default_factory=list)
    encoding: "asyncio.Future[TaskResult] | None" = None


class EncoderInputs:
    def __init__(
        self,
        tasks: TaskRunner,
        row_bytes: int,
        tell: Callable[[Sequence, Event], None],
        failed: Callable[[Sequence, str, bool], None],
        changed: Callable[[], None],
    ) -> None:
        self._tasks = tasks
        self._row_bytes = row_bytes
        self._tell = tell
        self._failed = failed
        self._changed = changed
        self._wanted: dict[bytes, _PendingItem] = {}

    def __contains__(self, secret: bytes) -> bool:
        return secret in self._wanted

    def ask_for(self, running: list[Sequence], address: str) -> None:
        asked = {(wanted.sequence, wanted.index) for wanted in self._wanted.values()}
        for sequence in running:
            for index in sequence.missing_mm_items():
                if (sequence, index) not in asked:
                    self._wanted[secret := secrets.token_bytes(16)] = _PendingItem(sequence, index)
                    self._tell(sequence, EmbeddingsNeeded(sequence.job.id, index, secret, address))

    def take(self, segment: Segment, payload: Payload, receipt: Receipt) -> None:
        """`first_block` is the part's number, and `num_blocks` that of all parts."""
        wanted = self._wanted[segment.secret]
        if segment.first_block == 0:  # another encode worker may be starting over
            wanted.parts.clear()
        size = sum(map(len, wanted.parts)) + len(payload)
        if wanted.encoding or segment.first_block != len(wanted.parts) or size > self._size(wanted):
            receipt(TICKET_GONE)
            return
        wanted.parts.append(bytes(payload) if isinstance(payload, memoryview) else payload.cpu().numpy().tobytes())
        is_whole = size == self._size(wanted)
        if is_whole:
            self._arrived(segment.secret, b"".join(wanted.parts))
        receipt(None if is_whole or len(wanted.parts) < segment.num_blocks else "the embeddings are too few")

    def _size(self, wanted: _PendingItem) -> int:
        return wanted.sequence.job.mm_items[wanted.index].rows * self._row_bytes

    def encode_here(self, secret: bytes) -> None:
        if (wanted := self._wanted.get(secret)) and not wanted.encoding:
            wanted.encoding = self._tasks.start(EncodeItem(wanted.sequence.job.mm_items[wanted.index]))
            wanted.encoding.add_done_callback(partial(self._encoded, secret))

    def _encoded(self, secret: bytes, future: "asyncio.Future[TaskResult]") -> None:
        if future.cancelled() or ((error := future.exception()) is None and secret not in self._wanted):
            return
        if not error and len(rows := future.result().files[0].data) == self._size(self._wanted[secret]):
            self._arrived(secret, rows)
        elif wanted := self._wanted.get(secret):
            reason = first_line(error) if error else "the model gave another number of rows than of tokens"
            self._failed(wanted.sequence, f"a picture could not be encoded ({reason})", isinstance(error, InvalidTask))

    def _arrived(self, secret: bytes, rows: bytes) -> None:
        wanted = self._wanted.pop(secret)
        wanted.sequence.embeddings[wanted.index] = rows
        self._changed()

    def drop(self, sequence: Sequence) -> None:
        for secret in [secret for secret, wanted in self._wanted.items() if wanted.sequence is sequence]:
            if encoding := self._wanted.pop(secret).encoding:
                encoding.cancel()
