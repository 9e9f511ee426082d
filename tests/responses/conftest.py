import pytest

from tests.support.cluster import Cluster


@pytest.fixture
def router_with(tmp_path, whole):
    """A router of the test's own, in front of a shared worker."""

    def start(**options):
        cluster.use(cluster.add_router(**options))
        return cluster.wait_until_healthy()

    with Cluster(tmp_path, None, state_dir=whole.state_dir) as cluster:
        yield start
