"""What a worker does with each type of message from a router or a planner."""

from functools import partial

from baton.protocol.messages import (
    Backlog,
    Cancel,
    Decode,
    FetchTextAssets,
    PauseAck,
    Prefill,
    RpcRequest,
    RunningReply,
    StoreTimeline,
    Task,
    TextAssetsReply,
    ToWorker,
)
from baton.protocol.model_spec import ModelSpec
from baton.worker.admission import Admission
from baton.worker.batch_policy import BatchPolicy
from baton.worker.component import MessageHandler, WorkerContext, WorkerParts
from baton.worker.control import ControlHandler, ControlHost
from baton.worker.sessions import Session


class MessageHandlers:
    """A table of handlers by message type. A message that has no handler on this worker is ignored."""

    def __init__(self, worker: ControlHost, context: WorkerContext, parts: WorkerParts, batches: BatchPolicy) -> None:
        self._worker = worker
        self._context = context
        self._tasks = parts.tasks
        self._control = ControlHandler(worker, context.stats, parts.roles)
        admission = Admission(worker, context, parts, batches)
        self._by_type: dict[type, MessageHandler] = {
            Decode: admission.offer,
            Prefill: admission.offer,
            Cancel: self._cancel,
            Task: self._offer_task,
            FetchTextAssets: self._send_text_assets,
            StoreTimeline: self._store_timeline,
            RunningReply: self._control.running_requests.on_reply,
            Backlog: self._record_backlog,
            RpcRequest: self._answer_rpc,
            PauseAck: self._record_pause_ack,
            ModelSpec: self._apply_model_spec,
            **parts.handlers,
        }

    def handle(self, session: Session, message: ToWorker) -> None:
        if handler := self._by_type.get(type(message)):
            handler(session, message)

    def session_ended(self, session: Session) -> None:
        """Drops the tasks and jobs of a router that is gone."""
        if self._tasks is not None:
            self._tasks.cancel(session)
        session.loading.clear()
        for sequence in list(session.jobs.values()):
            self._context.jobs.end(sequence)

    def _cancel(self, session: Session, cancel: Cancel) -> None:
        session.loading.pop(cancel.job_id, None)
        if cancel.job_id in session.jobs:
            self._context.jobs.end(session.jobs[cancel.job_id])
        elif self._tasks is not None:
            self._tasks.cancel(session, cancel.job_id)

    def _offer_task(self, session: Session, task: Task) -> None:
        if self._tasks is not None:
            self._tasks.offer(session, task, is_ready=self._worker.state == "ready")

    def _send_text_assets(self, session: Session, _message: FetchTextAssets) -> None:
        self._worker.sessions.send(session, TextAssetsReply(self._context.engine.text))

    def _store_timeline(self, _session: Session, message: StoreTimeline) -> None:
        self._context.stats.timelines.add(message.timeline)

    def _record_backlog(self, session: Session, backlog: Backlog) -> None:
        session.backlog = backlog.jobs

    def _answer_rpc(self, session: Session, request: RpcRequest) -> None:
        self._control.answer(request, partial(self._worker.sessions.send, session))

    def _record_pause_ack(self, session: Session, ack: PauseAck) -> None:
        session.acked_pause = ack.number

    def _apply_model_spec(self, _session: Session, spec: ModelSpec) -> None:
        if self._worker.reconciler:
            self._worker.reconciler.set_spec(spec)
