"""A media worker: a member of the cluster like any other, whose jobs are tasks."""

import asyncio
import logging
import secrets

import torch

from baton.engine.core.block_pool import BlockPool
from baton.kv_transfer.interface import Segment
from baton.kv_transfer.zeromq import ZmqTransport
from baton.protocol.channel import Endpoint, SocketGuard
from baton.protocol.keys import ClusterKeys
from baton.protocol.media import MAX_TASK_BYTES, EncodeItem, TaskInput, TaskResult, is_quick
from baton.protocol.messages import Cancel, Task, ToWorker
from baton.protocol.workers import Load, Totals, WorkerInfo, WorkerState
from baton.runtime.shutdown import while_running
from baton.worker.sessions import Session, Sessions
from baton.worker.settings import WorkerSettings
from baton.worker.task_runner import ReportProgress, RunTask, TaskRunner
from baton.worker.worker import WATCH_SECONDS

log = logging.getLogger(__name__)

PART_BYTES = 4 << 20


class MediaWorker:
    def __init__(self, perform: RunTask, settings: WorkerSettings, keys: ClusterKeys | None, totals: Totals) -> None:
        self.id = secrets.token_hex(6)
        self.host = settings.bind_address(has_secret=keys is not None)
        self._perform = perform
        self._stall_timeout = settings.task_stall_timeout
        self._quiet_seconds = 0.0
        self._is_draining = self._is_broken = False
        self._totals = totals
        self._guard = guard = SocketGuard(keys)
        self._tasks = TaskRunner(self._watched, totals, self._changed, self._deliver)
        self._transport = ZmqTransport(
            Endpoint(self.host, settings.advertise_host, settings.kv_port),
            guard,
            0,
            lambda _segment, _payload, receipt: receipt("a media worker only sends"),
            encryption=settings.kv_encryption,
        )
        control = Endpoint(self.host, settings.advertise_host, settings.control_port)
        self.sessions = Sessions(
            self.id,
            control,
            guard,
            BlockPool(0),
            self._handle,
            self._tasks.cancel,
            self.load,
            lambda: None,
            MAX_TASK_BYTES,
        )

    @property
    def state(self) -> WorkerState:
        is_stalled = self._is_broken or self._quiet_seconds > self._stall_timeout
        return "stalled" if is_stalled else "draining" if self._is_draining else "ready"

    def _watched(self, work: TaskInput, report: ReportProgress) -> TaskResult:
        """On the task's thread."""

        def reported(fraction: float) -> None:
            self._quiet_seconds = 0.0
            report(fraction)

        if is_quick(work):
            return self._perform(work, report)
        try:
            return self._perform(work, reported)
        except torch.AcceleratorError:  # CUDA stays broken for as long as the process lives
            self._is_broken = True
            raise
        finally:
            self._quiet_seconds = 0.0

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(WATCH_SECONDS)
            if not self._tasks.room and self.state != "stalled":
                self._quiet_seconds += WATCH_SECONDS
                if self._quiet_seconds > self._stall_timeout:
                    log.error("a task has made no progress for %g s (--task-stall-timeout)", self._stall_timeout)
                    self._tasks.fail_all("it has stalled")

    def _changed(self) -> None:
        self.sessions.flush_soon()

    def _handle(self, session: Session, message: ToWorker) -> None:
        if isinstance(message, Task):
            self._tasks.offer(session, message, is_open=self.state == "ready")
        elif isinstance(message, Cancel):
            self._tasks.cancel(session, message.job_id)

    async def _deliver(self, order: EncodeItem, rows: bytes) -> None:
        starts = range(0, len(rows), PART_BYTES)
        for number, start in enumerate(starts):
            receipts: asyncio.Queue[str | None] = asyncio.Queue()
            part = memoryview(rows)[start : start + PART_BYTES]
            self._transport.send(order.address, Segment(order.secret, number, len(starts)), part, receipts.put_nowait)
            if refusal := await receipts.get():
                raise ConnectionError(f"the embeddings were not taken: {refusal}")
            self._totals.kv_bytes_sent += len(part)

    async def run(self, info: WorkerInfo) -> None:
        try:
            await while_running(self.sessions.beat(), self._watch())
        finally:
            self.sessions.close()
            self._transport.close()

    def drain(self) -> None:
        self._is_draining = True
        self.sessions.refuse_newcomers()
        self._changed()

    def load(self) -> Load:
        self._totals.frames_rejected, self._totals.disconnects = dict(self._guard.rejected), self.sessions.disconnects
        room = self._tasks.room if self.state == "ready" else 0
        return Load(self.state, room, running=len(self._tasks), totals=self._totals)
