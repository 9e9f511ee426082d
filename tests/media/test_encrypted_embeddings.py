"""Image embeddings go over the KV connections, and are encrypted as KV is."""

from functools import partial

from baton.prefill_worker.encoder_inputs import EncoderInputs
from tests.media.files import random_image
from tests.media.models import VisionOracle
from tests.media.requests import answer
from tests.support.cluster import Cluster


def note_embeddings(path):
    """Runs in a worker's process."""
    arrived = EncoderInputs._arrived

    def noting(mm_items, secret, rows):
        path.write_bytes(secret + rows)
        arrived(mm_items, secret, rows)

    EncoderInputs._arrived = noting


def test_an_encode_worker_encrypts_embeddings_and_their_ticket(tmp_path, vision_model):
    noted = tmp_path / "embeddings"
    with Cluster(tmp_path, vision_model, cluster_secret="a secret of the test") as cluster:
        cluster.add_router()
        encoder = cluster.add_worker("encode", wait=False, encrypt_kv=True)
        decode = cluster.add_proxied_worker("decode", before=partial(note_embeddings, noted))
        cluster.wait_for_worker(encoder)
        expected = VisionOracle(vision_model).answer(random_image(1), "what")
        assert answer(cluster.wait_until_healthy(), random_image(1), "what") == expected
        secret, rows = noted.read_bytes()[:16], noted.read_bytes()[16:]
        assert len(decode.kv.seen) > len(rows)
        assert secret not in decode.kv.seen
        assert rows[:32] not in decode.kv.seen
