"""Creates, finds, lists and cancels batches."""

import asyncio
import logging
import random
import re
import time
from collections import defaultdict
from typing import NamedTuple

from baton.protocol.workers import ModelTask
from baton.router.cluster.worker_registry import WorkerRegistry
from baton.router.errors import ApiError
from baton.router.jobs.batch_job import AnswerLine, BatchJob, TenantBatches
from baton.router.jobs.batch_log import BatchEntry, BatchLog, BatchWork, StoredBatch
from baton.router.jobs.files import Files, sortable_id
from baton.router.jobs.lease import ClaimedJob, Lease, LeaseLost, claim
from baton.router.jobs.runner import JobRunner
from baton.router.jobs.stored_format import decode, encode
from baton.router.serving.core import default_model
from baton.router.store.interface import Record, Store
from baton.router.tenancy import Caller
from baton.router.validation import Json

log = logging.getLogger(__name__)

MAX_UNFINISHED = 100
"""The most unfinished batches of one tenant on one router."""
MAX_LINES_IN_FLIGHT = 2048
QUEUED_LINES = 32
"""So many lines more than the workers have seats for are started, so that no seat stays empty."""
_ID = re.compile(r"batch_[0-9a-f]{32}")
_UNSET = (
    *("errors", "output_file_id", "error_file_id", "finalizing_at", "completed_at", "failed_at", "expired_at"),
    *("cancelling_at", "cancelled_at"),
)


class BatchOrder(NamedTuple):
    fields: Json
    """The request's fields that the batch repeats."""
    window_seconds: float
    output_seconds: float | None


class Batches:
    def __init__(self, store: Store, worker_registry: WorkerRegistry, answer: AnswerLine) -> None:
        self.files = Files(store)
        self.runner = JobRunner("batches", store, self._resume)
        self._store = store
        self._worker_registry = worker_registry
        self._answer = answer
        self._tenants: defaultdict[str, TenantBatches] = defaultdict(lambda: TenantBatches(self._max_lines))

    def _max_lines(self) -> int:
        seats = sum(worker.load.most_jobs for model in self._worker_registry.models() for worker in model.decoders)
        return min(MAX_LINES_IN_FLIGHT, seats + QUEUED_LINES)

    async def create(self, caller: Caller, order: BatchOrder) -> Json:
        stored = await self.files.find(caller, order.fields["input_file_id"], "input_file_id")
        if stored.file["purpose"] != "batch":
            raise ApiError(400, 'The input file must have the purpose "batch".', param="input_file_id")
        if self._tenants[caller.tenant].count >= MAX_UNFINISHED:
            message = f"This tenant has {MAX_UNFINISHED} unfinished batches; wait for one to end."
            raise ApiError(429, message, code="too_many_requests")
        id_, now = sortable_id("batch_"), int(time.time())
        batch = {"id": id_, "object": "batch", "status": "in_progress", **order.fields, **dict.fromkeys(_UNSET)}
        batch |= {"created_at": now, "in_progress_at": now, "expires_at": now + int(order.window_seconds)}
        batch["request_counts"] = {"total": stored.num_lines, "completed": 0, "failed": 0}
        models = self._worker_registry.models()
        names = [name for model in models for adapter in (None, *model.adapters()) for name in model.names(adapter)]
        output_seconds = min(order.output_seconds or self._store.lifetime, self._store.lifetime)
        task: ModelTask = "embed" if order.fields["endpoint"] == "/v1/embeddings" else "generate"
        default = default_model(models, caller, (task,))
        work = BatchWork(caller.name, caller.priority, caller.weight, caller.models, names, output_seconds, default)
        record, first = Record(id_, caller.tenant, "", encode(StoredBatch(batch))), encode(BatchEntry())
        lifetime = order.window_seconds + self._store.lifetime
        lease = await Lease.create(self._store, record, encode(work), first, lifetime)
        self.runner.start(self._job(BatchLog(self.files, lease, record, work, [first]), record, work))
        return batch

    def _job(self, batch_log: BatchLog, record: Record, work: BatchWork) -> BatchJob:
        return BatchJob(batch_log, record.owner, work, self.files, self._answer, self._tenants[record.owner])

    async def _read(self, claimed: ClaimedJob) -> tuple[BatchLog, BatchWork]:
        work = decode(claimed.work, BatchWork)
        return await asyncio.to_thread(BatchLog, self.files, claimed.lease, claimed.record, work, claimed.entries), work

    async def _resume(self, claimed: ClaimedJob) -> BatchJob:
        batch_log, work = await self._read(claimed)
        log.info("taking over %s after %d lines", claimed.record.id, len(batch_log.answered))
        return self._job(batch_log, claimed.record, work)

    async def find(self, caller: Caller, id_: str) -> Json:
        records = await self._store.chain(id_, 1) if _ID.fullmatch(id_) else []
        if not records or records[0].owner != caller.tenant:
            message = f"There is no batch {id_[:100]!r}, or it is no longer kept."
            raise ApiError(404, message, param="batch_id", code="batch_not_found")
        return await self._with_progress(records[0])

    async def _with_progress(self, record: Record) -> Json:
        batch = decode(record.data, StoredBatch).batch
        if batch["status"] == "in_progress" and (written := await self._store.log(record.id, -1)):
            return batch | decode(written.entries[-1], BatchEntry).changes
        return batch

    async def page(self, caller: Caller, after: str | None, limit: int) -> list[Json]:
        records = await self._store.owned(caller.tenant, after, limit, descending=True, prefix="batch_")
        return [await self._with_progress(record) for record in records]

    async def cancel(self, caller: Caller, id_: str) -> Json:
        """Takes the batch from its router, which learns of that when it next writes, and ends it here."""
        while (batch := await self.find(caller, id_))["status"] == "in_progress":
            if claimed := await claim(self._store, id_):
                batch_log, work = await self._read(claimed)
                try:
                    if batch_log.batch["status"] == "in_progress":
                        await batch_log.write(BatchEntry({"status": "cancelling", "cancelling_at": int(time.time())}))
                except LeaseLost:
                    await asyncio.sleep(random.random())  # Two cancels must not keep fencing each other out.
                    continue
                self.runner.start(self._job(batch_log, claimed.record, work))
                return batch_log.batch
        return batch
