"""`baton serve --ray` on a real cluster of two nodes. Ray listens everywhere, so it gets a host with only loopback."""

import os
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress
from types import SimpleNamespace

import httpx
import psutil
import pytest

from tests.support import autoscaling
from tests.support.autoscaling import ready
from tests.support.cluster import MODEL, essence, events, request
from tests.support.hosts import Host
from tests.support.processes import is_alive, wait_for
from tests.support.serving import BATON, serving

pytestmark = [pytest.mark.deploy, pytest.mark.timeout(600)]

NODES = """
import sys
from ray.cluster_utils import Cluster

cluster = Cluster(shutdown_at_exit=False)
for _ in range(2):
    cluster.add_node(num_cpus=2, node_ip_address="127.0.0.1", include_dashboard=False, object_store_memory=80 << 20)
print("address", cluster.address, flush=True)
sys.stdin.read()
"""


@pytest.fixture(scope="module")
def ray():
    with ExitStack() as stack:
        try:
            host = Host(stack, "ray", None)
        except PermissionError as error:
            pytest.skip(f"network namespaces are not permitted here ({error})")
        host.ip("link set lo up")
        stack.enter_context(host.entered())
        home = stack.enter_context(tempfile.TemporaryDirectory())  # short, since Ray keeps sockets in it
        with open(f"{home}/ray_bootstrap_config.yaml", "w") as file:  # noqa: PTH123
            file.write("{}")  # or Ray would ask cloud metadata services where it is
        env = os.environ | {"HOME": home, "TMPDIR": home, "RAY_USAGE_STATS_ENABLED": "0"}
        env["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # keeps 127.0.0.1 as the nodes' address
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        nodes = stack.enter_context(subprocess.Popen([sys.executable, "-c", NODES], env=env, **pipes))

        @stack.callback
        def end():
            parent = psutil.Process(nodes.pid)
            for process in (family := [*parent.children(recursive=True), parent]):
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            wait_for(lambda: not any(is_alive(process.pid) for process in family), "Ray to end")

        address = next(line.split()[1] for line in nodes.stdout if line.startswith("address "))
        yield SimpleNamespace(address=address, env=env)


def test_it_serves_replaces_what_is_killed_and_scales(ray, tmp_path, tiny_model):
    flags = "--ray", ray.address, "--served-model-name", MODEL, "--split", "always", *autoscaling.FLAGS
    with serving(tmp_path, tiny_model, *flags, env=ray.env) as server:
        body = request("a", max_tokens=4000, stream=True, stream_options={"include_usage": True})
        with httpx.stream("POST", f"{server.url}/v1/completions", json=body, timeout=120) as reply:
            undisturbed = essence(events(reply))
            assert reply.headers["x-baton-prefill-worker"]
        workers = [psutil.Process(ready(server, role)[0]["pid"]) for role in ("prefill", "decode")]
        nodes = [next(each.pid for each in worker.parents() if each.name() == "raylet") for worker in workers]
        assert len(set(nodes)) == 2

        for victim in (lambda worker: worker, psutil.Process.parent):  # the worker, and then its actor
            (old,) = ready(server, "decode")
            with httpx.stream("POST", f"{server.url}/v1/completions", json=body, timeout=120) as reply:
                chunks = events(reply)
                taken = [next(chunks) for _ in range(5)]
                victim(psutil.Process(old["pid"])).kill()
                assert essence([*taken, *chunks]) == undisturbed
            wait_for(lambda old=old: {new["id"] for new in ready(server, "decode")} - {old["id"]}, "a new worker", 120)
            assert not is_alive(old["pid"])

        autoscaling.check_it_scales(server)
        pids = [worker["pid"] for role in ("prefill", "decode") for worker in ready(server, role)]
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(60) == 0
        assert not any(map(is_alive, pids))
        assert "Traceback" not in server.log.read_text()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--ray", "127.0.0.1:9"], "cannot use Ray at 127.0.0.1:9"),
        (["--kv-cache-tokens", "1000000000000"], "not enough memory"),
    ],
)
def test_what_cannot_start_ends_the_command_with_the_reason(ray, tmp_path, tiny_model, flags, message):
    command = [BATON, "serve", tiny_model, "--port", "0", "--state-dir", tmp_path, "--ray", ray.address, *flags]
    result = subprocess.run(command, env=ray.env, capture_output=True, text=True, timeout=180)
    assert (result.returncode, message in result.stderr.splitlines()[-1]) == (1, True), result.stderr
