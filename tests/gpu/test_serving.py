"""The GPU back end in real workers."""

import pytest
import torch

from tests.gpu.conftest import DEVICE, ON_GPU
from tests.gpu.test_engine import SIZES
from tests.support.cluster import Cluster
from tests.support.engines import random_tokens
from tests.support.processes import wait_for
from tests.support.tiny_models import save_model

PROMPT = random_tokens(40, 0)
GREEDY = {"temperature": 0, "max_tokens": 100 if ON_GPU else 10}
OPTIONS = {
    "device": DEVICE,
    "attention_backend": "triton",
    "kernels": "gpu",
    "max_num_seqs": 2,
    "kv_cache_tokens": 1024,
}
OPTIONS |= {"gpu_memory_utilization": 0.25} if ON_GPU else {}


@pytest.fixture
def cluster(tmp_path):
    with Cluster(tmp_path, save_model(tmp_path / "model", **SIZES)) as cluster:
        yield cluster


def assert_alike(answer, expected):
    """Rounding differs with how a GPU computed the KV, so answers may part where two tokens are nearly tied."""
    assert len(answer["token_ids"]) == len(expected["token_ids"])
    for position, token_id in enumerate(answer["token_ids"]):
        assert answer["logprobs"][position] == pytest.approx(expected["logprobs"][position], abs=0.05)
        if token_id != expected["token_ids"][position]:
            break


@pytest.mark.parametrize("backend", ["triton"], indirect=True)
def test_a_split_request_outlives_its_decode_worker(cluster, backend):
    cluster.with_workers("prefill", "decode", "decode", transport="nccl", **OPTIONS)
    with cluster.under_way(PROMPT, **GREEDY) as stream:
        assert cluster.figures(stream.decode)["prompt_tokens_computed"] == 0
        stream.decode.kill()
        answer = stream.finish()
    assert cluster.metric("baton_recoveries_total") == 1
    assert_alike(answer, cluster.answer(PROMPT, cache_salt="cold", **GREEDY))
    if ON_GPU:
        assert "falls back to ZeroMQ: both workers are on one GPU" in cluster.workers[0].log
        assert cluster.total("nccl_fallbacks")


@pytest.mark.parametrize("backend", ["triton"], indirect=True)
def test_tensor_parallel_prefill_sends_through_a_group(cluster, backend):
    if ON_GPU and torch.cuda.device_count() < 2:
        pytest.skip("tensor parallelism and NCCL transfers need two GPUs")
    cluster.with_workers("decode", transport="nccl", **OPTIONS, **{"gpus": 1} if ON_GPU else {})
    expected = cluster.answer(PROMPT, cache_salt="whole", **GREEDY)
    prefill = cluster.add_worker("prefill", transport="nccl", tensor_parallel_size=2, **OPTIONS)
    cluster.complete([5, 6], max_tokens=2)
    prefill.wait_for_log("now goes through")
    assert_alike(cluster.answer(PROMPT, **GREEDY), expected)
    wait_for(lambda: cluster.figures(prefill)["nccl_bytes_sent"], "the count of bytes")
    cluster.workers[0].kill()
    cluster.add_worker("decode", tensor_parallel_size=2, **OPTIONS)
    assert_alike(cluster.answer(PROMPT, **GREEDY), expected)
