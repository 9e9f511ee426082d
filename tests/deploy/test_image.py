"""The CPU image, built from the Dockerfile. Its containers run on a host that has only loopback."""

import re
import secrets
import shutil
from contextlib import ExitStack, suppress

import httpx
import openai
import pytest

from tests.deploy.images import USER, Containers, build, first_process
from tests.support.hosts import Host
from tests.support.processes import wait_for
from tests.support.tiny_models import REAL_MODEL

pytestmark = [pytest.mark.image, pytest.mark.timeout(3600)]

URL = "http://127.0.0.1:8000"
OFFLINE = {"HF_HUB_OFFLINE": "1"}
# KubeRay's own probes, for a worker node and for the head.
RAYLET_PROBE = "wget --tries 1 -T 2 -q -O- http://localhost:52365/api/local_raylet_healthz | grep success"
HEAD_PROBE = f"{RAYLET_PROBE} && wget --tries 1 -T 10 -q -O- http://localhost:8265/api/gcs_healthz | grep success"


@pytest.fixture(scope="module")
def plain_image():
    return build()


@pytest.fixture(scope="module")
def ray_image():
    return build("ray")


@pytest.fixture
def containers_of(tmp_path, real_model):
    """Gives containers of an image, and a volume for /cache that holds the model as a download would leave it."""
    with ExitStack() as stack:

        def containers_of(image):
            host = Host(stack, "containers", None)
            host.ip("link set lo up")
            stack.enter_context(host.entered())
            containers = stack.enter_context(Containers(image, tmp_path))
            cache, repository = containers.volume("cache"), real_model.parents[1]
            shutil.copytree(repository, cache / "huggingface/hub" / repository.name)
            for path in cache.rglob("*"):
                shutil.chown(path, USER, USER)
            return containers, {"/cache": cache}

        yield containers_of


def check_it_answers(*running):
    def is_healthy():
        assert all(each.process.poll() is None for each in running)
        with suppress(httpx.TransportError):
            return httpx.get(f"{URL}/health", trust_env=False).is_success

    wait_for(is_healthy, "/health", 600)
    client = openai.OpenAI(base_url=f"{URL}/v1", api_key="none", http_client=httpx.Client(trust_env=False))
    question = {"model": REAL_MODEL, "temperature": 0, "input": "What is the capital of France?"}
    response = client.responses.create(**question, max_output_tokens=20)
    assert "Paris" in response.output_text
    assert client.responses.retrieve(response.id).output_text == response.output_text
    schema = {"type": "object", "properties": {"sure": {"type": "boolean"}}, "required": ["sure"]}
    text = {"format": {"type": "json_schema", "name": "a", "schema": schema | {"additionalProperties": False}}}
    assert re.fullmatch(r'{\s*"sure":\s*(true|false)\s*}', client.responses.create(**question, text=text).output_text)
    assert httpx.get(f"{URL}/ui", follow_redirects=True, trust_env=False).is_success


def check_it_stops_cleanly(container):
    first_process(container).terminate()
    assert container.process.wait(120) == 0
    assert not re.search("Traceback|WARNING|Read-only|Permission denied", container.log.read_text())


def test_it_serves_as_its_own_user_on_a_read_only_root(plain_image, containers_of):
    containers, volumes = containers_of(plain_image)
    writer = containers.start("writer", command=["sh", "-c", "id -un; touch /opt/baton/x"])
    assert writer.process.wait(60) == 1
    assert re.fullmatch("baton\n.*Read-only file system\n", writer.log.read_text())
    assert (containers.root / "cache").stat().st_uid == USER  # a new Docker volume takes this owner
    assert not shutil.which("g++", path=containers.root / "usr/bin")

    server = containers.start("serve", "serve", REAL_MODEL, "--split", "always", volumes=volumes, variables=OFFLINE)
    check_it_answers(server)
    family = [first_process(server), *first_process(server).children(recursive=True)]
    assert {each.uids().effective for each in family} == {USER}
    assert any("_native_" in mapped.path for each in family for mapped in each.memory_maps())
    assert all(
        each["kv_bytes_sent"] + each["kv_bytes_received"] for each in httpx.get(f"{URL}/cluster").json()["workers"]
    )
    check_it_stops_cleanly(server)


def test_a_router_needs_no_cache_as_in_the_chart(plain_image, containers_of):
    containers, volumes = containers_of(plain_image)
    shared = {"/tmp": containers.volume("tmp")}
    variables = OFFLINE | {"BATON_STATE_DIR": "/tmp/baton"}
    router = containers.start("router", "router", volumes=shared, variables=variables)
    worker = containers.start("worker", "worker", "decode", REAL_MODEL, volumes=shared | volumes, variables=variables)
    check_it_answers(router, worker)
    for container in (router, worker):
        check_it_stops_cleanly(container)


def test_the_ray_image_passes_kuberay_s_probes_and_serves(ray_image, containers_of):
    containers, volumes = containers_of(ray_image)
    (volumes["/cache"] / "ray_bootstrap_config.yaml").write_text("{}")  # or Ray asks cloud metadata services
    variables = OFFLINE | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}  # keeps 127.0.0.1 as the node's address
    variables |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    start = "ray start --head --block --dashboard-agent-listen-port=52365 --num-cpus=2 --object-store-memory=80000000"
    head = containers.start("head", command=["/bin/bash", "-lc", "--", start], volumes=volumes, variables=variables)

    def succeeds(*command):
        return containers.start_in(head, "probe", *command).process.wait(120) == 0

    wait_for(lambda: succeeds("bash", "-c", HEAD_PROBE), "KubeRay's probes", 600)
    assert succeeds("/bin/bash", "-lc", "--", "ray health-check --address 127.0.0.1:6379")  # a worker pod waits for it
    server = containers.start_in(head, "serve", "baton", "serve", REAL_MODEL, "--ray", "auto")
    check_it_answers(head, server)
    check_it_stops_cleanly(server)
