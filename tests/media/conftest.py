from pathlib import Path

import pytest

from tests.support.cluster import Cluster


def pytest_collection_modifyitems(items):
    for item in items:
        if Path(__file__).parent in item.path.parents:
            item.add_marker("media")


@pytest.fixture(scope="session")
def vision_model(tmp_path_factory):
    from tests.media.models import save_vision_model

    return save_vision_model(tmp_path_factory.mktemp("llava"))


@pytest.fixture(scope="session")
def image_model(tmp_path_factory):
    from baton.benchmarks.figures.pipelines import save_image_pipeline

    return save_image_pipeline(tmp_path_factory.mktemp("image_model"))


@pytest.fixture(scope="session")
def video_model(tmp_path_factory):
    from baton.benchmarks.figures.pipelines import save_video_pipeline

    return save_video_pipeline(tmp_path_factory.mktemp("video_model"))


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    """A cluster for the whole module, with nothing running yet."""
    with Cluster(tmp_path_factory.mktemp("cluster"), None) as cluster:
        yield cluster
