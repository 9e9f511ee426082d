"""Workers of several ranks, on Gloo."""

import os
import signal
from contextlib import ExitStack
from functools import partial

import psutil
import pytest
import torch

from tests.support.cluster import Cluster
from tests.support.engines import generate, job, load, random_tokens
from tests.support.processes import is_alive, wait_for
from tests.support.tiny_models import save_model

pytestmark = pytest.mark.slow
SIZES = {"num_attention_heads": 8, "attention_bias": True, "mlp_bias": True, "dtype": torch.float32}
SLOW_SCATTER = """
import time
from baton.engine.kv_cache.tensors import KVCache
scatter = KVCache.scatter
KVCache.scatter = lambda *arguments: (time.sleep(0.3), scatter(*arguments))
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("biased"), tie_word_embeddings=True, **SIZES)


@pytest.fixture(scope="module")
def check(model):
    engine = load(model)

    def check(answer, prompt, count=24):
        (expected,) = generate(engine, [job(prompt, count, seed=1)])
        assert answer["token_ids"] == [sample.token_id for sample in expected]
        assert answer["logprobs"] == pytest.approx([sample.logprob for sample in expected], abs=2e-4)

    return check


@pytest.fixture
def cluster(tmp_path, model):
    with Cluster(tmp_path, model) as cluster:
        cluster.add_router()
        yield cluster


def start(cluster, *workers, **options):
    started = [cluster.add_worker(role, wait=False, tensor_parallel_size=size, **options) for role, size in workers]
    for worker in started:
        cluster.wait_for_worker(worker)
    cluster.wait_until_healthy()
    return started


def check_split(cluster, check, prefill, decode):
    prompt, received = random_tokens(300, prefill.id + decode.id), cluster.figures(decode)["kv_bytes_received"]
    check(cluster.answer(prompt), prompt)
    cluster.wait_until_idle()
    assert cluster.figures(decode)["kv_bytes_received"] - received == 19 * 2 * 2 * 2 * 16 * 16 * 4
    assert cluster.figures(decode)["prompt_tokens_computed"] == 0


def test_pools_of_any_sizes_match_one_process_and_a_dead_rank_ends_its_worker(cluster, check):
    two_prefill, two_decode = start(cluster, ("prefill", 2), ("decode", 2), transport="nccl")
    check_split(cluster, check, two_prefill, two_decode)

    with cluster.under_way([5, 6], max_tokens=300) as stream:
        (one_decode,) = start(cluster, ("decode", 1))
        (follower,) = psutil.Process(two_decode.pid).children()
        follower.kill()
        check(stream.finish(), [5, 6], 300)
    assert two_decode.wait() == 1
    assert two_decode.log.endswith(f"baton: rank 1 (pid {follower.pid}) was ended by signal 9, so its worker ends\n")
    check_split(cluster, check, two_prefill, one_decode)

    (follower,) = psutil.Process(two_prefill.pid).children()
    two_prefill.kill()
    wait_for(lambda: not is_alive(follower.pid), "the follower to end with its leader")
    one_decode.kill()
    one_prefill, two_decode = start(cluster, ("prefill", 1), ("decode", 2), transport="nccl")
    check_split(cluster, check, one_prefill, two_decode)
    one_prefill.wait_for_log("now goes through Gloo")
    for worker in (one_prefill, two_decode):
        worker.signal(signal.SIGTERM)
        assert worker.wait() == 0


def test_decoding_waits_until_every_rank_has_written_the_kv(cluster, check, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(SLOW_SCATTER)  # only followers are started afresh, and import it
    before = partial(search_first, tmp_path)
    check_split(cluster, check, *start(cluster, ("prefill", 1), ("decode", 2), before=before))


def search_first(folder):
    os.environ["PYTHONPATH"] = os.pathsep.join([str(folder), os.environ.get("PYTHONPATH", "")])


def test_four_ranks_share_two_kv_heads_keep_one_answer_and_drain(cluster, check):
    prefill, decode = start(cluster, ("prefill", 4), ("decode", 4))
    check_split(cluster, check, prefill, decode)
    alone = cluster.answer([7, 8, 9])
    with ExitStack() as stack:
        stream = stack.enter_context(cluster.under_way([5, 6], max_tokens=300))
        assert cluster.answer([7, 8, 9]) == alone
        start(cluster, ("decode", 1))
        ranks = [psutil.Process(decode.pid), *psutil.Process(decode.pid).children()]
        for rank in ranks:  # as systemd does
            rank.send_signal(signal.SIGTERM)
        assert decode.wait() == 0
        check(stream.finish(), [5, 6], 300)
    assert (cluster.metric("baton_moves_total"), cluster.total("prompt_tokens_computed")) == (1, 300 + 3 + 3 + 2)
    wait_for(lambda: not any(is_alive(rank.pid) for rank in ranks), "all ranks to end")
