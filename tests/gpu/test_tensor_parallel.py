"""Workers of two ranks on the GPU back end. On GPUs it needs two."""

from tests.gpu.conftest import ON_GPU
from tests.gpu.models import SIZES, assert_greedy
from tests.gpu.test_serving import GREEDY, LENGTH, OPTIONS, PROMPT
from tests.models.oracle import oracle_of
from tests.support.cluster import Cluster
from tests.support.processes import wait_for
from tests.support.tiny_models import save_model


def test_tensor_parallel_prefill_sends_through_a_group(tmp_path):
    model = save_model(tmp_path / "model", **SIZES, num_hidden_layers=2 if ON_GPU else 1)
    options, oracle = OPTIONS | {"attention_backend": "flashinfer" if ON_GPU else "triton"}, oracle_of(model)
    with Cluster(tmp_path, model) as cluster:
        cluster.with_workers("decode", transport="nccl", **options, **{"gpus": 1} if ON_GPU else {})
        prefill = cluster.add_worker("prefill", transport="nccl", tensor_parallel_size=2, **options)
        cluster.complete([5, 6], max_tokens=2)
        prefill.wait_for_log("now goes through")
        assert_greedy(cluster.answer(PROMPT, **GREEDY), PROMPT, oracle, LENGTH)
        wait_for(lambda: cluster.figures(prefill)["nccl_bytes_sent"], "the count of bytes")
        cluster.workers[0].kill()
        cluster.add_worker("decode", tensor_parallel_size=2, **options)
        assert_greedy(cluster.answer(PROMPT, **GREEDY), PROMPT, oracle, LENGTH)
