"""The Helm chart, in a real API server. Both that and the containers run on a host of their own."""

import json
import signal
import subprocess
from pathlib import Path

import httpx
import openai
import psutil
import pytest
import yaml
from cryptography import x509

from baton.cli import COMMANDS, build_parser
from baton.flags import read, settings_of
from tests.deploy.kubelet import Kubelet, pod_of, programs
from tests.deploy.kubernetes import CHART, DEPLOY, Kubernetes, api_server_program, helm, objects
from tests.support.hosts import Network
from tests.support.processes import wait_for
from tests.support.programs import program
from tests.support.serving import BATON

pytestmark = [pytest.mark.deploy, pytest.mark.timeout(900)]

EVERYTHING = Path(__file__).with_name("everything.yaml")
VALUES = {"plain": CHART / "values.yaml", "everything": EVERYTHING}
VALUES |= {path.stem: path for path in sorted((DEPLOY / "helm/examples").iterdir())}


@pytest.fixture(scope="module")
def node():
    # Whatever has to be fetched is fetched now, since the host has no way out.
    helm("version"), api_server_program(), programs(), program("docker-compose", None, "docker-compose")
    with Network() as network, (host := network.add_host("node")).entered():
        yield host


@pytest.fixture(scope="module")
def kubernetes(node, tmp_path_factory):
    with Kubernetes(tmp_path_factory.mktemp("kubernetes")) as server:
        yield server.start()


def settings_given(arguments, variables):
    """All that the command would read, which refuses what it could not use."""
    flags = build_parser().parse_args(arguments)
    groups = COMMANDS[flags.command].groups
    known = {setting.variable for group in groups for setting in settings_of(group)}
    assert {name for name in variables if name.startswith("BATON_")} <= known
    return {name: value for group in groups for name, value in vars(read(group, flags, variables)).items()}


def settings_in(container):
    variables = {each["name"]: each.get("value", "x" * 20) for each in container["env"]}
    assert len(variables) == len(container["env"])
    return settings_given(container["args"], variables)


@pytest.mark.parametrize("name", VALUES)
def test_it_lints_and_installs_and_every_pod_is_admitted(kubernetes, name):
    helm("lint", "--strict", CHART, "-f", VALUES[name])
    kubernetes.add_namespace(name, "restricted" if name in ("plain", "laptop") else "privileged")
    release = kubernetes.install(name, None, "-f", VALUES[name])
    pods = [pod_of(each) for each in release.values() if "spec" in each and pod_of(each)]
    assert len(pods) >= 6
    for pod in pods:
        if "valkey" not in pod["metadata"]["labels"].values():  # its controller would add the volume
            path = f"/api/v1/namespaces/{name}/pods?dryRun=All&fieldValidation=Strict"
            kubernetes.create(path, metadata={"name": "p", "labels": pod["metadata"]["labels"]}, spec=pod["spec"])
        for container in pod["spec"]["containers"]:
            if container["command"] == ["baton"]:
                assert settings_in(container)


def test_options_reach_the_pods_that_they_are_for():
    release = objects(helm("template", "baton", CHART, "-f", EVERYTHING))

    def container(name):
        return release["Deployment", f"baton-{name}"]["spec"]["template"]["spec"]["containers"][0]

    large, small = container("large-prefill"), container("small-prefill")
    assert large["resources"]["limits"] == {"nvidia.com/gpu": 4, "rdma/ib": 1, "memory": "64Gi"}
    assert large["securityContext"]["capabilities"] == {"add": ["IPC_LOCK", "DAC_OVERRIDE"], "drop": ["ALL"]}
    assert large["image"] == "registry.example.com/baton:1-cuda"
    wanted = {"tensor_parallel_size": 4, "device": "cuda", "kv_cache_tokens": 2_000_000, "served_model_name": "big one"}
    assert settings_in(large).items() >= wanted.items()
    assert (settings_in(small)["device"], small["securityContext"]["capabilities"]) == ("cpu", {"drop": ["ALL"]})
    assert settings_in(container("large-planner")).items() >= {"max_decode": 9, "disable_flips": False}.items()
    assert settings_in(container("small-planner")).items() >= {"kubernetes": (), "ttft_target": 0.5}.items()
    kinds = {kind for kind, _ in release}
    assert {"HorizontalPodAutoscaler", "ScaledObject", "PodMonitor", "PrometheusRule", "HTTPRoute"} <= kinds
    assert [name for kind, name in release if kind == "Role"] == ["baton-large-planner"]
    assert not {("Deployment", "baton-etcd"), ("StatefulSet", "baton-valkey"), ("Secret", "baton-keys")} & set(release)
    assert json.loads(release["ConfigMap", "baton-dashboard"]["data"]["baton.json"])["panels"]
    for (kind, name), each in release.items():
        if kind == "Deployment" and "planner" not in name:
            pod = each["spec"]["template"]["spec"]
            delay = int(
                pod["containers"][0].get("lifecycle", {}).get("preStop", {}).get("exec", {}).get("command", [0])[-1]
            )
            assert pod["terminationGracePeriodSeconds"] > delay + settings_in(pod["containers"][0])["drain_timeout"]
            assert ("replicas" in each["spec"]) == ("whole" in name)
            assert each["spec"]["strategy"]["rollingUpdate"]["maxSurge"] == ("router" in name)


@pytest.mark.parametrize(
    ("setting", "key"),
    [
        ("decode.replica=2", "replica"),
        ("decode.replicas=two", "/decode/replicas"),
        ("prefill.autoscaling.mode=auto", "/prefill/autoscaling/mode"),
        ("decode.resources.requests.memory=2GB", "/decode/resources/requests/memory"),
        ("models[0].name=My_Model,models[0].model=m", "/models/0/name"),
        ("models[0].name=a", "model"),
        ("models[0].name=a,models[0].model=m,models[1].name=b,models[1].model=m", "models[1].servedName"),
        ("decode.autoscaling.minReplicas=9", "decode.autoscaling.minReplicas"),
        ("decode.autoscaling.mode=keda", "keda.prometheusAddress"),
        ("decode.autoscaling.mode=hpa,planner.maxWorkers=1", "planner.maxWorkers"),
        ("router.extraArgs=null", "extraArgs"),
        ("requireApiKey=null", "requireApiKey"),
        ("decode.rdma=null", "decode.rdma"),
        ("decode.hostNetwork=true", "networkPolicy.nodes"),
        (r"decode.resources.limits.nvidia\.com/gpu=1", "decode.gpus"),
        ("decode.ports.kv=7201", "decode.ports"),
        ("httpRoute.enabled=true", "httpRoute.parentRefs"),
        ("etcd.existingSecret=login", "etcd.endpoints"),
        ("cache.create=true,cache.hostPath=/models", "cache.hostPath"),
    ],
)
def test_a_wrong_value_fails_the_install_by_name(kubernetes, setting, key):
    assert key in kubernetes.helm("default", "install", "wrong", CHART, "--set", setting, fails=True)


def test_switching_autoscaling_on_does_not_shrink_a_pool(kubernetes):
    kubernetes.add_namespace("switch", "restricted")
    for mode, is_dry in (("none", False), ("planner", True), ("planner", False), ("hpa", False)):
        values = {"decode": {"replicas": 5, "autoscaling": {"mode": mode}}, "planner": {"dryRun": is_dry}}
        kubernetes.install("switch", values)
        assert kubernetes.replicas("switch", "baton-smollm2-decode") == 5
    path = "/apis/apps/v1/namespaces/switch/deployments/baton-smollm2-decode/scale"
    patch = {"json": {"spec": {"replicas": 8}}, "headers": {"content-type": "application/merge-patch+json"}}
    assert kubernetes.call("PATCH", path, **patch).is_success
    kubernetes.install("switch", values)
    assert kubernetes.replicas("switch", "baton-smollm2-decode") == 8


def test_a_worker_that_is_a_container_s_first_process_ends_on_sigterm_while_it_starts(node, tmp_path, tiny_model):
    command = [
        "unshare",
        "--pid",
        "--fork",
        "--kill-child",
        BATON,
        "worker",
        "decode",
        tiny_model,
        "--state-dir",
        tmp_path,
    ]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as outer:
        try:
            (worker,) = wait_for(psutil.Process(outer.pid).children, "the worker")
            wait_for(lambda: "libtorch" in Path(f"/proc/{worker.pid}/maps").read_text(), "its imports to begin")
            worker.terminate()
            assert outer.wait(60) == 143
        finally:
            outer.kill()


def test_the_containers_serve_and_the_planner_scales_a_deployment(kubernetes, node, tmp_path, tiny_model):
    values = {
        "models": [{"name": "tiny", "model": str(tiny_model), "servedName": "tiny"}],
        "decode": {"autoscaling": {"mode": "planner", "minReplicas": 3}},
        "planner": {"extraArgs": ["--load-window", 2]},
    }
    kubernetes.add_namespace("live", "restricted")
    release = kubernetes.install("live", values)
    with Kubelet(kubernetes, "live", release, tmp_path, node.address) as kubelet:
        secrets = {name: kubelet.secret(f"baton-{name}") for name in ("keys", "etcd")}
        certificate = x509.load_pem_x509_certificate(secrets["etcd"]["tls.crt"].encode())
        names = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
        assert names.get_values_for_type(x509.DNSName) == ["baton-etcd.live.svc"]

        running = {name: kubelet.start(f"baton-{name}") for name in ("etcd", "valkey", "router")}
        kubelet.wait_for_probes(running["router"])  # with no worker
        running |= {name: kubelet.start(f"baton-tiny-{name}") for name in ("prefill", "decode", "planner")}
        for each in running.values():
            kubelet.wait_for_probes(each)
        url = f"http://{node.address}:8000"
        admin = httpx.Client(
            base_url=url, headers={"authorization": f"Bearer {secrets['keys']['admin-key']}"}, trust_env=False
        )
        wait_for(lambda: [w["state"] for w in admin.get("/cluster").json()["workers"]] == ["ready"] * 2, "the workers")
        wait_for(lambda: admin.get("/health").is_success, "the model")

        assert kubelet.start("baton-test").process.wait(120) == 0
        assert all(w["kv_bytes_sent"] + w["kv_bytes_received"] for w in admin.get("/cluster").json()["workers"])
        client = openai.OpenAI(
            base_url=f"{url}/v1", api_key=secrets["keys"]["api-key"], http_client=httpx.Client(trust_env=False)
        )
        response = client.responses.create(model="tiny", input="the fox", max_output_tokens=16)
        assert client.responses.retrieve(response.id).output == response.output

        assert admin.get("/v1/models").status_code == 401
        with pytest.raises(httpx.TransportError):
            httpx.get("https://127.0.0.1:2379/version", verify=False, trust_env=False)
        ping = [Path(programs()["valkey-server"]).with_name("valkey-cli"), "ping"]
        assert "NOAUTH" in subprocess.run(ping, capture_output=True, text=True).stdout

        wait_for(lambda: kubernetes.replicas("live", "baton-tiny-decode") == 3, "the planner to scale")
        apps = "/apis/apps/v1/namespaces/live/deployments"
        for path in (
            f"{apps}/baton-tiny-decode",
            f"{apps}/baton-tiny-prefill/scale",
            "/api/v1/namespaces/live/secrets",
        ):
            assert kubernetes.call("GET", path, kubelet.token).status_code == 403

        kubernetes.install("live", values | {"image": {"tag": "next"}})
        assert kubernetes.replicas("live", "baton-tiny-decode") == 3
        assert {name: kubelet.secret(f"baton-{name}") for name in secrets} == secrets

        running["decode"].process.send_signal(signal.SIGTERM)
        assert running["decode"].process.wait(60) == 0
        assert kubelet.passes(running["router"], "readinessProbe")
        for name in ("router", "prefill", "decode", "planner"):
            assert all(json.loads(line)["level"] != "error" for line in running[name].log.read_text().splitlines())


def test_the_compose_file_is_valid_and_its_commands_can_be_read():
    command = [program("docker-compose", None, "docker-compose"), "-f", DEPLOY / "compose.yaml", "config"]
    secrets = {"BATON_CLUSTER_SECRET": "x" * 32, "BATON_ADMIN_KEY": "y"}
    services = yaml.safe_load(subprocess.check_output(command, env=secrets))["services"]
    for name in ("router", "prefill", "decode"):
        variables = {key: value for key, value in services[name]["environment"].items() if value is not None}
        assert settings_given(["worker"] * (name != "router") + services[name]["command"], variables)["etcd"]
    assert (
        "BATON_CLUSTER_SECRET"
        in subprocess.run(command, env={"BATON_ADMIN_KEY": "y"}, capture_output=True, text=True).stderr
    )
