"""KV tiers in a worker on the GPU back end."""

from tests.gpu.models import assert_greedy
from tests.gpu.test_serving import GREEDY, LENGTH, OPTIONS, PROMPT, model, use_stand_ins  # noqa: F401
from tests.models.oracle import oracle_of
from tests.support.cluster import Cluster
from tests.support.processes import wait_for


def test_a_prefix_comes_back_from_host_memory_and_from_a_disk(tmp_path, model):  # noqa: F811
    options = OPTIONS | {"attention_backend": "triton", "before": use_stand_ins, "kv_disk_dir": tmp_path / "kv"}
    with Cluster(tmp_path, model) as cluster:
        cluster.with_workers("decode", kv_offloading_size=0.1, **options).answer(PROMPT, **GREEDY)
        wait_for(lambda: cluster.total("kv_disk_bytes_written"), "the prompt to be saved")
        for route in ("/release_memory", "/resume_memory"):
            cluster.http.post(route, json={}).raise_for_status()
        assert_greedy(cluster.answer(PROMPT, **GREEDY), PROMPT, oracle_of(model), LENGTH)
        assert cluster.total("kv_host_tokens_loaded") == 16
        cluster.workers[0].kill()
        assert_greedy(
            cluster.with_workers("decode", **options).answer(PROMPT, **GREEDY), PROMPT, oracle_of(model), LENGTH
        )
        assert cluster.total("kv_disk_tokens_loaded") == 16
