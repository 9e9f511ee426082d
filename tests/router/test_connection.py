"""HTTP as clients other than Python's speak it."""

import json
import socket

import pytest

from tests.support.cluster import read_reply, request

OFFER = b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAMAAABkAAQAoAAAAAIAAAAA\r\n"


def connect(cluster):
    client = socket.create_connection((cluster.http.base_url.host, cluster.http.base_url.port), timeout=60)
    client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    return client


@pytest.mark.parametrize("is_chunked", [False, True])
@pytest.mark.parametrize("piece_bytes", [7, 1 << 20])
def test_an_offer_of_http2_is_declined_and_the_request_answered(split, is_chunked, piece_bytes):
    body = json.dumps(request("the fox")).encode()
    framed = b"Content-Length: %d\r\n\r\n%b" % (len(body), body)
    if is_chunked:
        framed = b"Transfer-Encoding: chunked\r\n\r\n%x\r\n%b\r\n0\r\n\r\n" % (len(body), body)
    sent = b"POST /v1/completions HTTP/1.1\r\nHost: x\r\n" + OFFER + framed
    with connect(split) as client:
        for _ in range(2):
            for start in range(0, len(sent), piece_bytes):
                client.sendall(sent[start : start + piece_bytes])
            assert read_reply(client)["choices"] == split.complete("the fox")["choices"]
        client.sendall(b"GET /v1/models HTTP/1.1\r\nHost: x\r\n" + OFFER + b"\r\n")
        assert read_reply(client)["object"] == "list"


@pytest.mark.parametrize(
    ("sent", "cause"),
    [
        (b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", "not valid HTTP/1.1"),
        (b"CONNECT localhost:1 HTTP/1.1\r\n\r\n", "not a proxy"),
    ],
)
def test_another_protocol_is_refused_in_words(split, sent, cause):
    with connect(split) as client:
        client.sendall(sent)
        assert cause in read_reply(client)["error"]["message"]
