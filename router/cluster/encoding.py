"""Has an encode worker send a picture's embeddings to the worker that needs them."""

import logging

from protocol.jobs import Picture
from protocol.media import Encode
from protocol.messages import EncodeHere, Needs
from router.cluster.errands import Errands
from router.cluster.fleet import ServedModel
from router.cluster.link import Link
from router.cluster.placement import rendezvous
from router.errors import ApiError

log = logging.getLogger(__name__)


async def supply(errands: Errands, model: ServedModel, needy: Link, picture: Picture, needs: Needs) -> None:
    """If none does, for whatever reason, that worker encodes the picture itself."""

    def encoders() -> list[Link]:
        able = [link for link in model.encoders if link.takes_jobs and _pairs(link, needy)]
        if not able:
            raise _NoEncoder
        return able

    try:
        place = encoders().index(rendezvous(picture.digest, encoders()))  # each has a queue of its own
        work = Encode(picture, needs.secret, needs.address)
        await errands.run(f"encode {place} {model.name}", encoders, work, affinity=picture.digest, is_promised=True)
        return
    except ApiError as error:
        log.warning("%s worker %s encodes a picture itself: %s", needy.info.role, needy.info.id, error.message)
    except _NoEncoder:
        pass
    needy.tell(EncodeHere(needs.secret))


class _NoEncoder(Exception):
    pass


def _pairs(encoder: Link, needy: Link) -> bool:
    return encoder.info.fingerprint.weights == needy.info.fingerprint.weights
