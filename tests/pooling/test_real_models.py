"""`baton serve` tells by itself that a published model embeds or ranks, and gives what sentence-transformers gives."""

import re
import subprocess

import httpx
import numpy as np
import pytest

from tests.pooling.oracle import embedder, reranker
from tests.support.pooling_models import REAL_EMBEDDER, REAL_RERANKER, TEXTS
from tests.support.serving import serving

pytestmark = pytest.mark.slow


def ask(tmp_path, model, route, body, *flags):
    with serving(tmp_path, model, *flags) as server:
        example = re.search(r"curl .*\n.*", server.log.read_text())[0]
        assert b'"usage"' in subprocess.run(example, shell=True, capture_output=True, check=True).stdout
        assert {each["role"] for each in httpx.get(f"{server.url}/cluster").json()["workers"]} == {"prefill"}
        return httpx.post(f"{server.url}/v1/{route}", json=body, timeout=60).raise_for_status().json()


def test_an_embedding_model(tmp_path):
    data = ask(tmp_path, REAL_EMBEDDER, "embeddings", {"input": TEXTS}, "--autoscale", "--ttft-target", "1")["data"]
    np.testing.assert_allclose([each["embedding"] for each in data], embedder(REAL_EMBEDDER).encode(TEXTS), atol=1e-5)


def test_a_reranker(tmp_path):
    results = ask(tmp_path, REAL_RERANKER, "rerank", {"query": "Who slept?", "documents": TEXTS})["results"]
    expected = reranker(REAL_RERANKER).rank("Who slept?", TEXTS)
    assert [each["index"] for each in results] == [each["corpus_id"] for each in expected]
    assert [each["relevance_score"] for each in results] == pytest.approx([e["score"] for e in expected], abs=1e-4)
