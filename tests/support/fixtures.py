"""The fixtures that all suites share. `tests/conftest.py` loads them as a plugin."""

import gc
import os

import pytest

from baton.engine.checkpoint.files import fetch
from tests.support import processors
from tests.support.cluster import Cluster
from tests.support.etcd import Etcd
from tests.support.servers import Redis
from tests.support.templates import tokenizer_for
from tests.support.tiny_models import REAL_MODEL, save_model


def pytest_collection_finish(session):
    gc.freeze()  # otherwise every full garbage collection would walk over torch and transformers
    if any(item.get_closest_marker("media") for item in session.items):
        os.environ["PRELOAD_MEDIA"] = "1"  # for tests/support/preloaded.py


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def real_model():
    return fetch(REAL_MODEL, None)


@pytest.fixture
def new_cluster(tmp_path, tiny_model):
    """A cluster of the test's own, with nothing running yet."""
    with Cluster(tmp_path, tiny_model) as cluster:
        yield cluster


@pytest.fixture
def etcd(tmp_path):
    with Etcd(tmp_path) as server:
        yield server.start()


@pytest.fixture
def etcd_cluster(tmp_path, tiny_model, etcd):
    """A cluster of the test's own whose members meet in etcd. It has a router, and no workers yet."""
    with Cluster(tmp_path, tiny_model, etcd=etcd.url, etcd_lease=2) as cluster:
        cluster.add_router()
        yield cluster


@pytest.fixture
def redis(tmp_path):
    with Redis(tmp_path) as server:
        yield server


def _shared(tmp_path_factory, model, *roles):
    with Cluster(tmp_path_factory.mktemp("cluster"), model) as cluster:
        yield cluster.with_workers(*roles, logits_processors=processors.FLAG)


@pytest.fixture(scope="session")
def shared_split(tmp_path_factory, tiny_model):
    yield from _shared(tmp_path_factory, tiny_model, "prefill", "decode")


@pytest.fixture(scope="session")
def shared_whole(tmp_path_factory, tiny_model):
    yield from _shared(tmp_path_factory, tiny_model, "decode")


@pytest.fixture
def split(shared_split):
    """A running cluster that splits every request."""
    yield shared_split
    shared_split.wait_until_idle()


@pytest.fixture
def whole(shared_whole):
    """A running cluster with no prefill worker."""
    yield shared_whole
    shared_whole.wait_until_idle()


@pytest.fixture(scope="session")
def qwen(tmp_path_factory):
    """Qwen3's real template, on a model that says what a test tells it to."""
    folder, tokenizer = tmp_path_factory.mktemp("qwen"), tokenizer_for("qwen3")
    tokenizer.add_tokens(["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"], special_tokens=True)
    tokenizer.save_pretrained(save_model(folder / "model"))
    with Cluster(folder, folder / "model") as cluster:
        cluster.tokenizer = tokenizer
        cluster.say = lambda text: {
            "logits_processors": ["say"],
            "custom_params": {"tokens": tokenizer.encode(text, add_special_tokens=False)},
        }
        cluster.add_router(trust_request_chat_template=True)
        yield cluster.with_workers("prefill", "decode", logits_processors=processors.FLAG)
