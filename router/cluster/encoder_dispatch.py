"""Has an encode worker send a picture's embeddings to the worker that needs them."""

import logging

from baton.protocol.jobs import MultiModalItem
from baton.protocol.media import EncodeItem
from baton.protocol.messages import EmbeddingsNeeded, EncodeLocally
from baton.router.cluster.media_task import Errands
from baton.router.cluster.placement import rendezvous
from baton.router.cluster.worker_handle import WorkerHandle
from baton.router.cluster.worker_registry import ServedModel
from baton.router.errors import ApiError

log = logging.getLogger(__name__)


async def supply_embeddings(
    errands: Errands, model: ServedModel, needy: WorkerHandle, mm_item: MultiModalItem, needs: EmbeddingsNeeded
) -> None:
    """If none does, for whatever reason, that worker encodes the picture itself."""

    def encoders() -> list[WorkerHandle]:
        able = [worker for worker in model.encoders if worker.takes_jobs and _pairs(worker, needy)]
        if not able:
            raise _NoEncoder
        return able

    try:
        place = encoders().index(rendezvous(mm_item.digest, encoders()))  # each has a queue of its own
        work = EncodeItem(mm_item, needs.secret, needs.address)
        await errands.run(f"encode {place} {model.name}", encoders, work, affinity=mm_item.digest, is_promised=True)
        return
    except ApiError as error:
        log.warning("%s worker %s encodes a picture itself: %s", needy.info.role, needy.info.id, error.message)
    except _NoEncoder:
        pass
    needy.tell(EncodeLocally(needs.secret))


class _NoEncoder(Exception):
    pass


def _pairs(encoder: WorkerHandle, needy: WorkerHandle) -> bool:
    return encoder.info.fingerprint.weights == needy.info.fingerprint.weights
