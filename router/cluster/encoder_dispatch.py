"""Has an encode worker send an image's embeddings to the prefill or decode worker that needs them."""

import logging
from typing import Protocol

from baton.protocol.jobs import MultiModalItem
from baton.protocol.media import EncodeItem, TaskInput, TaskResult
from baton.protocol.messages import EmbeddingsNeeded, EncodeLocally
from baton.router.cluster.media_task import ListWorkers
from baton.router.cluster.placement import rendezvous
from baton.router.cluster.worker_handle import WorkerHandle
from baton.router.cluster.worker_registry import ServedModel
from baton.router.errors import ApiError

log = logging.getLogger(__name__)


class TaskDispatcher(Protocol):
    async def run_task(
        self,
        queue: str,
        workers: ListWorkers,
        work: TaskInput,
        *,
        affinity: str,
        is_promised: bool,
        no_worker_timeout: float,
    ) -> TaskResult: ...


async def supply_embeddings(
    dispatcher: TaskDispatcher,
    model: ServedModel,
    receiver: WorkerHandle,
    mm_item: MultiModalItem,
    needed: EmbeddingsNeeded,
) -> None:
    """If no encode worker sends the embeddings, for whatever reason, `receiver` is told to encode the image itself."""

    def encoders() -> list[WorkerHandle]:
        weights = receiver.info.fingerprint.weights
        return [each for each in model.encoders if each.takes_jobs and each.info.fingerprint.weights == weights]

    if ready := encoders():
        queue = f"encode {ready.index(rendezvous(mm_item.digest, ready))} {model.name}"  # one for each encode worker
        work = EncodeItem(mm_item, needed.secret, needed.address)
        try:
            await dispatcher.run_task(
                queue, encoders, work, affinity=mm_item.digest, is_promised=True, no_worker_timeout=0.0
            )
            return
        except ApiError as error:
            if encoders():
                info = receiver.info
                log.warning("%s worker %s encodes an image itself: %s", info.role, info.id, error.message)
    receiver.send(EncodeLocally(needed.secret))
