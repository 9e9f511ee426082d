"""Chunks go straight to a socket, from a template. Neither may change what a client reads."""

import json
import socket
from http.client import HTTPResponse

import pytest

from tests.support.cluster import MODEL, essence, events, request
from tests.support.processes import wait_for


@pytest.mark.parametrize("route", ["completions", "chat/completions"])
def test_plain_chunks_equal_those_that_are_rendered_in_full(whole, route):
    def chunks(**fields):
        prompt = {"prompt": "fox"} if route == "completions" else {"messages": [{"role": "user", "content": "fox"}]}
        body = {"model": MODEL, "max_tokens": 300, "n": 2, "seed": 2, "temperature": 2, "ignore_eos": True, **prompt}
        with whole.http.stream(
            "POST", f"/v1/{route}", json=body | {"stream": True, "request_id": "r"} | fields
        ) as reply:
            found = [chunk | {"created": 0, "usage": None} for chunk in events(reply) if chunk["choices"]]
        return sorted(found, key=lambda chunk: chunk["choices"][0]["index"])

    plain = chunks(stream_options={"include_usage": True})
    assert plain == chunks(stream_options={"include_usage": True, "continuous_usage_stats": True})
    assert all(escaped in json.dumps(plain) for escaped in ("\\u00", "\\ufffd", "\\\\"))


@pytest.mark.slow
def test_a_client_that_stops_reading_misses_nothing_and_holds_nobody_up(whole):
    fields = {
        "max_tokens": 7000,
        "logprobs": 20,
        "return_tokens_as_token_ids": True,
    }  # 7 MB: more than a kernel buffers
    body = json.dumps(request([5, 6], stream=True, stream_options={"include_usage": True}, **fields)).encode()
    with socket.socket() as client:
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        client.connect((whole.http.base_url.host, whole.http.base_url.port))
        before = whole.total("tokens_generated")
        client.sendall(b"POST /v1/completions HTTP/1.1\r\nhost: x\r\ncontent-length: %d\r\n\r\n%b" % (len(body), body))
        wait_for(lambda: whole.listing()[0]["tokens_generated"] > before + 6000, "the socket to be full")
        assert whole.answer([7, 8])["finish_reason"] == "length"
        reply = HTTPResponse(client)
        reply.begin()
        lines = [line[6:] for line in reply.read().splitlines() if line.startswith(b"data: {")]
    assert essence(map(json.loads, lines)) == whole.answer([5, 6], **fields)
