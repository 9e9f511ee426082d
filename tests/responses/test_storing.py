"""What is acknowledged is kept, whatever happens to the store's disk, its server or the other routers."""

import shutil
import signal
import stat

import httpx
import pytest
from redis import Redis as RedisClient

from tests.responses.checks import final_response, read_events
from tests.responses.test_api import UNKNOWN, post
from tests.support.cluster import Cluster
from tests.support.disks import small_disk
from tests.support.processes import wait_for
from tests.support.proxy import Proxy
from tests.support.servers import Redis

IMAGE = f"/v1/images/files/{10**11}-{'0' * 32}.png"


def outcome(reply):
    return reply.status_code, (reply.json().get("error") or {}).get("code")


def stored(cluster, **fields):
    return post(cluster, **fields).raise_for_status().json()["id"]


def test_nothing_is_acknowledged_into_a_state_directory_that_was_deleted(new_cluster):
    cluster = new_cluster.with_workers("decode")
    other, before = cluster.add_router(), stored(cluster)
    shutil.rmtree(cluster.state_dir, ignore_errors=True)  # the processes may be making it again already
    after = stored(cluster)
    assert httpx.get(f"{other.url}/v1/responses/{after}").status_code == 200
    assert cluster.http.get(f"/v1/responses/{before}").status_code == 404
    for router in (cluster.router, other):
        router.kill()
    cluster.use(cluster.add_router())
    assert post(cluster.wait_until_healthy(), previous_response_id=after).status_code == 200
    assert stat.S_IMODE(cluster.state_dir.stat().st_mode) == 0o700


def test_two_routers_go_on_together_when_only_the_stores_file_is_deleted(new_cluster):
    cluster = new_cluster.with_workers("decode")
    other = cluster.add_router()
    assert httpx.get(f"{other.url}/v1/responses/{stored(cluster)}").status_code == 200
    (cluster.state_dir / "responses.sqlite").unlink()
    for _ in range(2):
        assert httpx.get(f"{other.url}/v1/responses/{stored(cluster)}").status_code == 200


@pytest.mark.parametrize("had_run", [False, True], ids=["first start", "restart"])
def test_on_a_full_disk_processes_start_and_serve_and_responses_can_be_deleted(tmp_path, tiny_model, had_run):
    folder = tmp_path / "disk"
    with small_disk(folder, 8) as disk, Cluster(tmp_path, tiny_model, state_dir=folder / "state") as cluster:
        ids = []
        if had_run:
            cluster.add_router(before=disk.join)
            cluster.with_workers("decode", before=disk.join)
            ids = [stored(cluster) for _ in range(30)]
            for process in cluster.processes:  # a clean end removes the files that SQLite needs to open the store
                process.signal(signal.SIGTERM)
                process.wait()
        disk.fill()
        cluster.use(cluster.add_router(before=disk.join))
        cluster.with_workers("decode", before=disk.join, core_share="1/2")
        disk.fill()
        assert cluster.post("a").status_code == post(cluster, store=False).status_code == 200
        assert outcome(post(cluster)) == (507, "store_full")
        disk.free()
        ids.append(stored(cluster))
        disk.fill()
        for id_ in ids:
            assert cluster.http.get(f"/v1/responses/{id_}").status_code == 200
            assert cluster.http.delete(f"/v1/responses/{id_}").status_code == 200
        cluster.workers[0].signal(signal.SIGTERM)  # it takes its entry away
        cluster.workers[0].wait()


@pytest.mark.parametrize("kind", ["sqlite", "redis"])
def test_a_tenant_that_fills_its_share_stops_only_itself(router_with, request, tmp_path, kind):
    def as_key(key, **fields):
        cluster.http.headers["authorization"] = f"Bearer {key}"
        return post(cluster, **fields)

    store = request.getfixturevalue("redis").url if kind == "redis" else f"sqlite:{tmp_path}/own.sqlite"
    cluster = router_with(store=store, store_max_mib=100, store_tenant_share=0.002, api_key="ann,bob")
    large = {"background": True, "stream": True, "max_output_tokens": 4000, "top_logprobs": 20}
    ended = final_response(list(read_events(as_key("ann", **large))))
    assert (ended["status"], ended["error"]["code"]) == ("failed", "rate_limit_exceeded")
    assert "used up its share" in ended["error"]["message"]
    ids = [ended["id"]]
    while len(ids) < 20 and (reply := as_key("ann", top_logprobs=20)).is_success:
        ids.append(reply.json()["id"])
    assert outcome(as_key("ann")) == (429, "store_share_used")
    assert as_key("ann", store=False).status_code == 200
    assert {cluster.http.delete(f"/v1/responses/{id_}").status_code for id_ in ids} == {200}
    assert as_key("ann").status_code == as_key("bob").status_code == 200
    cluster.router.kill()


def test_a_router_follows_a_failover_of_redis(router_with, redis, tmp_path):
    (tmp_path / "replica").mkdir()
    with Redis(tmp_path / "replica", masterauth="hush") as replica, Proxy(f"tcp://127.0.0.1:{redis.port}") as name:
        old, new = (RedisClient.from_url(server.url) for server in (redis, replica))
        old.config_set("masterauth", "hush", "repl-diskless-sync-delay", 0)
        new.replicaof("127.0.0.1", redis.port)
        wait_for(lambda: old.info().get("slave0", {}).get("state") == "online", "the replica")
        cluster = router_with(store=name.address.replace("tcp://", "redis://:hush@"))
        before = stored(cluster)
        assert new.exists(f"baton:response:{before}")
        old.execute_command("FAILOVER")
        wait_for(lambda: old.info()["master_failover_state"] == "no-failover", "the failover")
        assert (old.info()["role"], new.info()["role"]) == ("slave", "master")
        name._target = "127.0.0.1", replica.port  # as with DNS, the connections that are open stay where they are
        after = stored(cluster, previous_response_id=before)
        assert new.exists(f"baton:response:{after}")


def test_routers_that_share_no_store_say_so_until_one_leaves(tmp_path, etcd):
    def outcomes(router):
        return [outcome(httpx.get(router.url + path)) for path in (f"/v1/responses/{UNKNOWN}", IMAGE)]

    def wait_until(expected, *routers):
        wait_for(lambda: all(outcomes(router) == expected for router in routers), expected)

    working, apart = [(404, "response_not_found"), (404, "file_not_found")], [(503, "store_not_shared")] * 2
    with Cluster(tmp_path, None, etcd=etcd.url) as cluster:
        here = [cluster.add_router(etcd_lease=2) for _ in range(2)]
        leaving = cluster.add_router(state_dir=tmp_path / "elsewhere", etcd_lease=1000)
        wait_until(apart, *here, leaving)
        assert "--store" in cluster.http.get(f"/v1/responses/{UNKNOWN}").text
        assert "--media-store" in cluster.http.get(IMAGE).text
        leaving.signal(signal.SIGTERM)
        wait_until(working, *here)
        for router in here:
            router.kill()
        successor = cluster.add_router(state_dir=tmp_path / "next")
        wait_until(working, successor)
