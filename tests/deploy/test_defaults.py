"""The chart's defaults lose nothing in a restart, and fail no request in an upgrade."""

import pytest

from tests.deploy.kubelet import pod_of
from tests.deploy.kubernetes import CHART, helm, objects

pytestmark = pytest.mark.deploy

SURGES, REPLACES = {"maxSurge": 1, "maxUnavailable": 0}, {"maxSurge": 0, "maxUnavailable": 1}


def rendered(**values):
    return objects(helm("template", "baton", CHART, values=values))


@pytest.mark.parametrize("etcd", [{}, {"persistence": None}], ids=["new values", "reused values"])
def test_etcd_has_a_disk(etcd):
    release = rendered(etcd=etcd, valkey={"persistence": {"storageClass": "fast"}})
    volume = {"name": "data", "persistentVolumeClaim": {"claimName": "baton-etcd"}}
    assert volume in pod_of(release["Deployment", "baton-etcd"])["spec"]["volumes"]
    claim = release["PersistentVolumeClaim", "baton-etcd"]["spec"]
    assert (claim["accessModes"], claim["storageClassName"]) == (["ReadWriteOnce"], "fast")


def test_etcd_can_go_without_a_disk():
    assert ("PersistentVolumeClaim", "baton-etcd") not in rendered(etcd={"persistence": {"enabled": False}})


@pytest.mark.parametrize(
    ("decode", "strategy"),
    [
        ({}, SURGES),
        ({"surge": None}, SURGES),
        ({"replicas": 3, "autoscaling": {"mode": "planner"}}, SURGES),
        ({"replicas": 2}, REPLACES),
        ({"surge": False}, REPLACES),
    ],
)
def test_a_decode_worker_that_may_be_the_only_one_serves_until_its_successor_is_ready(decode, strategy):
    release = rendered(decode=decode)
    assert release["Deployment", "baton-smollm2-decode"]["spec"]["strategy"]["rollingUpdate"] == strategy
    assert release["Deployment", "baton-smollm2-prefill"]["spec"]["strategy"]["rollingUpdate"] == REPLACES


@pytest.mark.parametrize(
    ("valkey", "most"),
    [
        ({}, 2 << 30),
        ({"resources": {"limits": {"memory": "1.5Gi"}}}, 768 << 20),
        ({"resources": {"limits": {"memory": 4_000_000_000}}}, 2_000_000_000),
        ({"maxMemory": "6G", "resources": {"limits": {"memory": "8Gi"}}}, 6_000_000_000),
    ],
)
def test_valkey_refuses_writes_before_it_is_killed_for_its_memory(valkey, most):
    arguments = pod_of(rendered(valkey=valkey)["StatefulSet", "baton-valkey"])["spec"]["containers"][0]["args"]
    wanted = {"--maxmemory": str(most), "--maxmemory-policy": "noeviction", "--appendfsync": "always"}
    assert dict(zip(arguments[::2], arguments[1::2], strict=True)).items() >= wanted.items()


def test_the_scraper_sends_the_routers_own_admin_key_and_only_to_them():
    release = rendered(existingSecret="mine", monitoring={"podMonitor": {"enabled": True}})
    variables = pod_of(release["Deployment", "baton-router"])["spec"]["containers"][0]["env"]
    (key,) = (each["valueFrom"]["secretKeyRef"] for each in variables if each["name"] == "BATON_ADMIN_KEY")
    endpoints = release["PodMonitor", "baton-metrics"]["spec"]["podMetricsEndpoints"]
    assert {each["port"]: each.get("authorization") for each in endpoints} == {
        "http": {"type": "Bearer", "credentials": key},
        "health": None,
    }


def test_a_single_router_s_videos_outlive_its_pod():
    release = rendered(router={"replicas": 1}, mediaModels=[{"name": "films", "role": "video", "model": "m"}])
    pod = pod_of(release["Deployment", "baton-router"])
    assert {"name": "media-store", "persistentVolumeClaim": {"claimName": "baton-files"}} in pod["spec"]["volumes"]
    assert release["PersistentVolumeClaim", "baton-files"]["spec"]["accessModes"] == ["ReadWriteOnce"]
    (term,) = pod["spec"]["affinity"]["podAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]
    assert term["labelSelector"]["matchLabels"] == pod["metadata"]["labels"]
    assert ("PersistentVolumeClaim", "baton-files") not in rendered(router={"replicas": 1})
