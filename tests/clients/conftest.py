"""`make test-clients`: real client libraries, unchanged, against SmolLM2 through the split."""

import pytest

from tests.support.cluster import Cluster
from tests.support.pooling_models import REAL_EMBEDDER, REAL_RERANKER


@pytest.fixture(scope="package")
def cluster(tmp_path_factory, real_model):
    with Cluster(tmp_path_factory.mktemp("clients"), real_model) as running:
        running.add_router(api_key="secret")
        running.use(running.router, key="secret")
        running.url = f"{running.router.url}/v1"
        for name, model in (("embedder", REAL_EMBEDDER), ("reranker", REAL_RERANKER)):
            running.add_worker("prefill", model, served_model_name=name, kv_cache_tokens=4096)
        yield running.with_workers("prefill", "decode")
