from pathlib import Path

import pytest

from tests.support.cluster import Cluster


def pytest_collection_modifyitems(items):
    for item in items:
        if Path(__file__).parent in item.path.parents:
            item.add_marker("models")


@pytest.fixture
def serve(tmp_path):
    """Starts a cluster that splits every request."""
    with Cluster(tmp_path, None) as cluster:

        def start(folder, roles=("prefill", "decode"), **options):
            cluster.model = folder
            return cluster.with_workers(*roles, **options)

        yield start
