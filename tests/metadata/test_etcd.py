"""Membership in a real etcd."""

import json
import re
import signal

import pytest
from aetcd import rpc

from tests.support.certificates import Certificates
from tests.support.cluster import Cluster
from tests.support.engines import random_tokens
from tests.support.etcd import Etcd
from tests.support.processes import wait_for
from tests.support.proxy import Proxy

pytestmark = pytest.mark.slow

PROMPT = random_tokens(100, "etcd")


def known(cluster):
    return {entry["id"] for entry in cluster.listing()}


def test_workers_routers_and_etcd_start_in_any_order(tmp_path, tiny_model, whole):
    with Etcd(tmp_path) as etcd, Cluster(tmp_path, tiny_model, etcd=etcd.url) as cluster:
        decode = cluster.add_worker("decode", state_dir=tmp_path / "host-1")
        router = cluster.add_router(state_dir=tmp_path / "host-2")
        for process in (decode, router):
            process.wait_for_log("etcd at .* failed")
        assert cluster.post(PROMPT).json()["error"]["code"] == "no_workers"
        etcd.start()
        prefill = cluster.add_worker("prefill", state_dir=tmp_path / "host-3", advertise_host="localhost")
        cluster.wait_until_healthy()
        assert set(etcd.entries()) == known(cluster) == {prefill.id, decode.id}
        assert cluster.answer(PROMPT) == whole.answer(PROMPT)
        assert cluster.total("kv_bytes_received") > 0


def test_a_prefix_keeps_clusters_apart(etcd_cluster, etcd):
    ours = etcd_cluster.add_worker("decode")
    etcd_cluster.use(etcd_cluster.add_router(etcd_prefix="/baton-2/"))
    theirs = etcd_cluster.add_worker("decode", etcd_prefix="/baton-2")
    assert known(etcd_cluster) == set(etcd.entries("/baton-2")) == {theirs.id}
    etcd_cluster.use(etcd_cluster.processes[0])
    assert known(etcd_cluster) == {ours.id}


def test_a_worker_leaves_at_once_when_it_drains_and_with_its_lease_when_killed(etcd_cluster, etcd):
    polite, killed = etcd_cluster.add_worker("decode", etcd_lease=1000), etcd_cluster.add_worker("decode")
    polite.signal(signal.SIGTERM)
    assert polite.wait() == 0
    assert set(etcd.entries()) == {killed.id}
    killed.kill()
    wait_for(lambda: not etcd.entries(), "the lease to run out")


@pytest.mark.parametrize("failure", ["kill", "pause"])
def test_the_next_endpoint_is_used_when_a_member_fails(tmp_path, tiny_model, failure):
    with Etcd(tmp_path, size=3) as etcd, Cluster(tmp_path, tiny_model, etcd=etcd.start().url) as cluster:
        first = cluster.with_workers("decode").workers[0]
        getattr(etcd.members[0], failure)()
        second = cluster.add_worker("prefill")
        first.wait_for_log("etcd answers again")
        assert set(etcd.entries()) == known(cluster) == {first.id, second.id}


def test_tls_with_client_certificates(tmp_path, tiny_model):
    certificates = Certificates(tmp_path / "ours")
    certificate, key = certificates.issue("baton")
    files = {"etcd_ca_file": certificates.authority, "etcd_cert_file": certificate, "etcd_key_file": key}
    with Etcd(tmp_path, certificates=certificates) as etcd, Cluster(tmp_path, tiny_model, **files) as cluster:
        cluster.options["etcd"] = etcd.start().url
        cluster.with_workers("decode")
        without = cluster.add_router(etcd_cert_file=None, etcd_key_file=None)
        distrustful = cluster.add_router(etcd_ca_file=Certificates(tmp_path / "other").authority)
        for router in (without, distrustful):
            router.wait_for_log("etcd at .* failed")
            cluster.use(router)
            assert not known(cluster)
        unusable = cluster.start("router", port=0, etcd_key_file=certificate)
        assert unusable.wait() == 1
        assert re.fullmatch(r"baton: cannot use --etcd-cert-file and --etcd-key-file .*\n", unusable.log)


def test_a_login_is_renewed_and_a_wrong_one_is_one_line(tmp_path, tiny_model, etcd):
    etcd.require_login("baton", "open sesame", "/baton")
    with Cluster(tmp_path, tiny_model, etcd=etcd.url, etcd_user="baton", etcd_password="open sesame") as cluster:
        cluster.with_workers("decode")
        for mistake in ({"etcd_password": "open barley"}, {"etcd_prefix": "/other"}):
            refused = cluster.start("router", port=0, **mistake)
            assert refused.wait() == 1
            assert re.fullmatch("baton: etcd at .* refused Baton .*check --etcd-user.*", refused.log.splitlines()[-1])
        etcd.kill()  # it forgets the tokens that it gave out
        cluster.workers[0].wait_for_log("etcd at .* failed")
        etcd.start()
        cluster.add_worker("prefill")
        cluster.workers[0].wait_for_log("etcd answers again")
        assert not any("sesame" in process.log or "barley" in process.log for process in cluster.processes)


def test_serving_goes_on_while_etcd_is_paused_past_the_lease(etcd_cluster, etcd, whole):
    cluster, expected = etcd_cluster.with_workers("prefill", "decode"), whole.answer(PROMPT)

    def serving_until(condition):
        assert cluster.answer(PROMPT) == expected
        return condition()

    etcd.members[0].pause()
    # A call gives up only after longer than the lease.
    wait_for(lambda: serving_until(lambda: all("failed" in w.log for w in cluster.workers)), "renewals to time out")
    etcd.members[0].resume()
    wait_for(lambda: serving_until(lambda: all("answers again" in w.log for w in cluster.workers)), "renewals")
    wait_for(lambda: set(etcd.entries()) == {worker.id for worker in cluster.workers}, "both to be listed")
    assert cluster.metric("baton_recoveries_total") == 0
    cluster.use(cluster.add_router())
    assert cluster.wait_until_healthy().answer(PROMPT) == expected


def test_a_worker_whose_lease_expired_is_still_used_and_registers_again(etcd_cluster, etcd, whole):
    with Proxy(etcd.url) as proxy:
        worker = etcd_cluster.add_worker("decode", etcd=proxy.address.replace("tcp", "http"))
        proxy.cut()
        wait_for(lambda: not etcd.entries(), "the lease to run out")
        assert etcd_cluster.wait_until_healthy().answer(PROMPT) == whole.answer(PROMPT)
        proxy.mend()
        wait_for(lambda: worker.id in etcd.entries(), "a new lease")
        etcd.call(rpc.KVStub, "DeleteRange", rpc.DeleteRangeRequest(key=f"/baton/workers/{worker.id}".encode()))
        wait_for(lambda: worker.id in etcd.entries(), "a deleted entry to come back")


def test_a_router_whose_watch_was_cut_and_compacted_lists_again(etcd_cluster, etcd):
    cluster = etcd_cluster
    with Proxy(etcd.url) as proxy:
        cluster.use(cluster.add_router(etcd=proxy.address.replace("tcp", "http")))
        old = cluster.add_worker("decode")
        proxy.cut()
        old.signal(signal.SIGTERM)
        old.wait()
        new = cluster.add_worker("decode", wait=False)
        (new_id,) = wait_for(etcd.entries, "the replacement")
        etcd.compact()
        assert new_id not in known(cluster)
        proxy.mend()
        cluster.wait_for_worker(new)
        wait_for(lambda: known(cluster) == {new_id}, "the true set")
        cluster.add_worker("prefill")  # and it watches again


def test_entries_that_cannot_be_used_are_named_once(etcd_cluster, etcd):
    worker = etcd_cluster.add_worker("decode")
    newer = json.loads(etcd.entries()[worker.id]) | {"id": "newer", "protocol": 99}
    etcd.put("/baton/workers/newer", json.dumps(newer).encode())
    etcd.put("/baton/workers/junk", b"\xff{")
    other = etcd_cluster.add_worker("prefill")
    assert known(etcd_cluster) == {worker.id, other.id}
    log = etcd_cluster.router.log
    assert log.count("worker 'newer' speaks protocol version 99") == log.count("not using '/baton/workers/junk'") == 1
