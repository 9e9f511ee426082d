"""`make test-clients`: real client libraries, unchanged, against SmolLM2 through the split."""

import pytest

from tests.support.cluster import Cluster


@pytest.fixture(scope="package")
def cluster(tmp_path_factory, real_model):
    with Cluster(tmp_path_factory.mktemp("clients"), real_model) as running:
        running.add_router(api_key="secret")
        running.use(running.router, key="secret")
        running.url = f"{running.router.url}/v1"
        yield running.with_workers("prefill", "decode")
