"""The cluster secret, and what becomes of bad frames between processes."""

import re
import socket

import pytest
import zmq
from msgspec import msgpack, structs

from baton.kv_transfer.interface import Segment
from baton.kv_transfer.messages import InlineSegment
from baton.metadata.registry import EntryCodec
from baton.protocol.keys import ClusterKeys
from baton.protocol.messages import Decode, Hello, Report
from baton.protocol.workers import Load
from baton.runtime.startup import StartupError
from baton.worker.settings import WorkerSettings
from tests.support.cluster import Cluster
from tests.support.control import listed
from tests.support.engines import job, random_tokens
from tests.support.processes import free_ports, wait_for
from tests.support.wire import shows_kv

SECRET = "correct horse battery"
PROMPT = random_tokens(100, "sockets")


@pytest.fixture
def open_socket():
    context, sockets = zmq.Context(), []
    yield lambda kind=zmq.DEALER: sockets.append(context.socket(kind)) or sockets[-1]
    context.destroy(linger=0)


def rejected(cluster, worker, reason):
    return cluster.metric("baton_worker_frames_rejected_total", worker=worker.id, reason=reason)


@pytest.mark.parametrize("encrypt_kv", [None, True], ids=["plain KV", "encrypted KV"])
def test_within_a_host_the_secret_encrypts_jobs_and_on_request_kv(tmp_path, tiny_model, whole, encrypt_kv):
    """One worker's --encrypt-kv is enough."""
    with Cluster(tmp_path, tiny_model, cluster_secret=SECRET) as cluster:
        cluster.add_router()
        cluster.add_worker("prefill", encrypt_kv=encrypt_kv, cluster_secret=SECRET + "\n")
        decode = cluster.add_proxied_worker("decode")
        assert cluster.wait_until_healthy().answer(PROMPT) == whole.answer(PROMPT)
        assert 0 < cluster.total("kv_bytes_received") < len(decode.kv.seen)
        assert b"prompt" not in decode.control.seen
        assert b"first_block" not in decode.kv.seen
        assert shows_kv(decode.kv.seen, tiny_model, PROMPT) == (not encrypt_kv)


def test_flags_that_contradict_encryption_are_refused():
    for options in ({"trusted_network": True}, {"transport": "nccl"}):
        with pytest.raises(StartupError, match="--encrypt-kv"):
            WorkerSettings(encrypt_kv=True, **options)


def test_only_a_holder_of_the_secret_is_heard(new_cluster, open_socket):
    new_cluster.options["cluster_secret"] = SECRET
    cluster = new_cluster.with_workers("decode")
    (worker,) = cluster.workers
    knows_the_public_key = ClusterKeys(ClusterKeys.derive(SECRET).server_secret, zmq.curve_keypair()[1])

    def refusals():
        return [rejected(cluster, worker, reason) for reason in ("unauthenticated", "malformed")]

    def is_refused_as_unauthenticated(keys):
        """One with no keys may hang up first. The worker then sees only a broken handshake, which is malformed."""
        before, stranger = refusals(), open_socket()
        if keys:
            keys.secure_client(stranger)
        stranger.connect(listed(cluster, worker).address)
        for message in (Hello(worker.id), Decode(job([5]))):
            stranger.send(msgpack.encode(message))
        wait_for(lambda: refusals() != before, "a refusal")
        assert not stranger.poll(0)
        stranger.close(linger=0)
        return refusals()[0] > before[0]

    assert is_refused_as_unauthenticated(knows_the_public_key)
    assert is_refused_as_unauthenticated(ClusterKeys.derive("some other long secret"))
    wait_for(lambda: is_refused_as_unauthenticated(None), "one with no keys to be refused as unauthenticated")
    assert cluster.total("tokens_generated") == 0
    cluster.add_router(cluster_secret=None).wait_for_log(f"cannot talk to decode worker {worker.id}.*cluster secret")
    assert cluster.post(PROMPT).status_code == 200


def test_a_worker_does_not_listen_beyond_loopback_without_a_secret():
    with pytest.raises(StartupError, match="only with a secret; set BATON_CLUSTER_SECRET"):
        WorkerSettings(bind_host="0.0.0.0").bind_address(has_secret=False)
    assert WorkerSettings(advertise_host="localhost").bind_address(has_secret=False) == "127.0.0.1"


def test_a_worker_drops_and_counts_bad_frames(new_cluster, open_socket, whole):
    (kv_port,) = free_ports(1)
    cluster = new_cluster
    cluster.add_router()
    worker = cluster.add_worker("decode", kv_port=kv_port)
    cluster.add_worker("prefill")
    control, kv = open_socket(), open_socket()
    control.connect(listed(cluster, worker).address)
    kv.connect(f"tcp://127.0.0.1:{kv_port}")
    no_ticket = msgpack.encode(InlineSegment(0, Segment(bytes(16), 0, 1)))
    for sender, frames in [
        (control, [b"\xc1"]),
        (control, [msgpack.encode(Decode(job([-1])))]),
        (kv, [b"", b""]),
        (control, [bytes(17 << 20)]),
        (kv, [no_ticket, bytes(17 << 20)]),
        (control, [msgpack.encode(Decode(job([5])))]),
        (control, [msgpack.encode(Hello(worker.id, "elsewhere:7", protocol=99))]),
        (kv, [no_ticket, b"x"]),
    ]:
        sender.send_multipart(frames)
    expected = {"malformed": 3, "oversized": 2, "unauthenticated": 1, "incompatible": 1, "no_ticket": 1}
    wait_for(lambda: cluster.figures(worker)["frames_rejected"] == expected, "every frame to be counted")
    assert "router elsewhere:7 speaks protocol version 99" in worker.log
    assert not control.poll(0)

    with socket.create_connection(("127.0.0.1", kv_port)) as browser:
        browser.sendall(b"GET / HTTP/1.1\r\n\r\n")
    control.send(bytes(33 << 20), copy=False)  # too long even to read: it costs its sender the connection
    wait_for(lambda: cluster.figures(worker)["disconnects"] >= 2, "both connections to end")
    assert cluster.answer(PROMPT) == whole.answer(PROMPT)
    assert cluster.total("kv_bytes_received") > 0


def test_a_router_drops_and_counts_bad_frames(etcd_cluster, etcd, open_socket):
    cluster = etcd_cluster.with_workers("decode")
    real = EntryCodec().decode("", etcd.entries()[cluster.workers[0].id])
    confused = open_socket(zmq.ROUTER)
    address = f"tcp://127.0.0.1:{confused.bind_to_random_port('tcp://127.0.0.1')}"
    etcd.put("/baton/workers/odd", EntryCodec.encode(structs.replace(real, id="odd", address=address)))
    peer, _hello = confused.recv_multipart()
    for frame in (b"\xc1", msgpack.encode(Report(Load(state="asleep")))):
        confused.send_multipart([peer, frame])
    wait_for(lambda: cluster.metric("baton_frames_rejected_total", reason="malformed") == 2, "both to be counted")
    assert re.search("dropped a frame as malformed", cluster.router.log)
    assert cluster.post(PROMPT).headers["x-baton-decode-worker"] == real.id
