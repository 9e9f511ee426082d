"""Every certificate that Baton is given can be replaced while it runs."""

import asyncio
import json
import shutil
import ssl
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx
import pytest

from baton.planner.kubernetes import Deployments
from baton.planner.pools import PoolError
from baton.planner.settings import ActionSettings
from baton.router.store.interface import Record, StoreDown
from tests.responses.test_stores import storage
from tests.support.certificates import Certificates
from tests.support.cluster import Cluster
from tests.support.etcd import Etcd
from tests.support.processes import wait_for
from tests.support.servers import Redis


@pytest.fixture
def authorities(tmp_path):
    return Certificates(tmp_path / "old"), Certificates(tmp_path / "new")


def mount(certificates, folder, name="baton"):
    """Puts an authority and a new certificate of it where a Secret's would be. Returns the three paths."""
    folder.mkdir(exist_ok=True)
    sources = certificates.authority, *certificates.issue(name)
    return list(map(shutil.copy, sources, [folder / "ca.crt", folder / "tls.crt", folder / "tls.key"]))


def test_a_router_and_a_worker_reach_etcd_again_after_all_certificates_are_replaced(tmp_path, tiny_model, authorities):
    old, new = authorities
    flags = dict(zip(["etcd_ca_file", "etcd_cert_file", "etcd_key_file"], mount(old, tmp_path / "tls"), strict=True))
    with Etcd(tmp_path, certificates=old) as etcd, Cluster(tmp_path, tiny_model, etcd=etcd.url, **flags) as cluster:
        etcd.start()
        cluster.with_workers("decode")
        etcd.kill()
        flags["etcd_key_file"].write_text("half of a key")
        for process in cluster.processes:
            process.wait_for_log("keeping the earlier certificates")

        mount(new, tmp_path / "tls")
        shutil.copy(new.authority, old.authority)
        for source, target in zip(new.issue("etcd"), old.issue("etcd"), strict=True):
            shutil.copy(source, target)
        etcd.certificates = new
        etcd.start()
        for process in cluster.processes:
            process.wait_for_log("(?s)loaded the new certificates.*etcd answers again")
        assert cluster.workers[0].id in etcd.entries()


def test_a_router_serves_its_new_certificate_and_stops_trusting_the_old_authority(new_cluster, tmp_path, authorities):
    old, new = authorities
    authority, certificate, key = mount(old, tmp_path / "tls")
    router = new_cluster.start("router", port=0, ssl_ca_certs=authority, ssl_certfile=certificate, ssl_keyfile=key)
    url = router.wait_for_log(r"listening at (\S+)")[1]

    def is_served(trusted, issuer):
        context = ssl.create_default_context(cafile=trusted.authority)
        context.load_cert_chain(*issuer.issue("client"))
        try:
            return httpx.get(f"{url}/live", verify=context).is_success
        except httpx.TransportError:
            return False

    wait_for(lambda: is_served(old, old), "the first certificate")
    shutil.copy(new.issue("early")[0], certificate)  # its key has not been replaced yet
    assert is_served(old, old)
    assert is_served(old, old)
    assert router.log.count("keeping the earlier certificates") == 1
    mount(new, tmp_path / "tls")
    assert [is_served(new, new), is_served(old, new), is_served(new, old)] == [True, False, False]


def test_a_store_reaches_redis_again_after_all_certificates_are_replaced(tmp_path, authorities):
    old, new = authorities
    authority, certificate, key = mount(old, tmp_path / "server")
    files = {"tls_ca_cert_file": authority, "tls_cert_file": certificate, "tls_key_file": key}
    options = "ssl_ca_certs={}&ssl_certfile={}&ssl_keyfile={}".format(*mount(old, tmp_path / "client"))
    record = Record("a", "me", "", b"kept")

    async def main(redis):
        store = storage(tmp_path, f"{redis.url}?{options}").stores().responses
        await store.put(record)
        redis.kill()
        mount(new, tmp_path / "server")
        redis.start()
        with pytest.raises(StoreDown):
            await store.chain("a", 1)
        mount(new, tmp_path / "client")
        assert await store.chain("a", 1) == [record]
        await store.close()

    with Redis(tmp_path, has_tls=True, appendfsync="always", **files) as redis:
        asyncio.run(main(redis))


class Scale(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"spec": {"replicas": 3}}).encode())


@contextmanager
def api_server(certificates):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(*certificates.issue("kubernetes"))
    with HTTPServer(("127.0.0.1", 0), Scale) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"https://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def test_the_planner_trusts_the_cluster_s_new_authority(tmp_path, authorities):
    old, new = authorities
    account = mount(old, tmp_path / "account")[0].parent
    for name in ("namespace", "token"):
        (account / name).write_text("baton")
    with api_server(new) as url:
        place = {"kubernetes_url": url, "kubernetes_credentials": str(account)}
        deployments = Deployments(ActionSettings(kubernetes=("decode",), decode_deployment="decode", **place))
        with pytest.raises(PoolError, match="CERTIFICATE_VERIFY_FAILED"):
            asyncio.run(deployments.size("decode"))
        mount(new, account)
        assert asyncio.run(deployments.size("decode")) == 3
