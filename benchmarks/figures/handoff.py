"""KV transfer bandwidth, plain and encrypted, against a bare TCP socket: `make bench-handoff`.

It also measures how long a request waits for its KV after prefill.
"""

import multiprocessing
import os
import random
import secrets
import socket
import statistics
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

import httpx

from baton.benchmarks.figures.server import baton_serve

ROUNDS, PIECE_BYTES = 15, 1 << 20


def _receive_and_discard(address: tuple[str, int], size: int) -> None:
    buffer = bytearray(PIECE_BYTES)
    with socket.create_connection(address) as connection:
        for _ in range(ROUNDS):
            left = size
            while left:
                left -= connection.recv_into(buffer, min(left, PIECE_BYTES))
            connection.sendall(b".")


def bare_seconds(connection: socket.socket, data: memoryview) -> float:
    """Times one send over TCP. The data comes from memory, as KV does, and is received into one small buffer."""
    start = time.perf_counter()
    connection.sendall(data)
    connection.recv(1)
    return time.perf_counter() - start


@contextmanager
def _server_client(model: str, *flags: str) -> Iterator[httpx.Client]:
    with baton_serve(model, *flags) as server, httpx.Client(base_url=server.url, timeout=None) as http:
        yield http


def _probe(http: httpx.Client) -> tuple[int, float]:
    """Times one transfer between the KV pools, and returns its bytes and its rate in GB/s."""
    pair = {worker["role"]: worker["id"] for worker in http.get("/cluster").json()["workers"]}
    timed = http.post("/transfer_probe", params=pair).raise_for_status().json()
    return timed["bytes"], timed["bytes"] / timed["seconds"] / 1e9


def main(model: str) -> None:
    """Both servers have a secret. `--encrypt-kv` gives one host's workers the cipher that two hosts use by default."""
    os.environ["BATON_CLUSTER_SECRET"] = secrets.token_hex(32)
    with _server_client(model) as http, _server_client(model, "--encrypt-kv") as encrypting:
        size, other_size = _probe(http)[0], _probe(encrypting)[0]
        if size != other_size:
            raise SystemExit("the two servers got KV pools of different sizes; free some memory")
        data = memoryview(b"\1" * size)
        plain, encrypted, bare = [], [], []
        with socket.create_server(("127.0.0.1", 0)) as listener:
            receiver = multiprocessing.Process(
                target=_receive_and_discard, args=(listener.getsockname(), size), daemon=True
            )
            receiver.start()
            with listener.accept()[0] as connection:
                for _ in range(ROUNDS):
                    bare.append(size / bare_seconds(connection, data) / 1e9)
                    plain.append(_probe(http)[1])
                    encrypted.append(_probe(encrypting)[1])
        bodies = ({"prompt": random.choices(range(1000, 20_000), k=1024), "max_tokens": 2} for _ in range(5))
        timings = [http.post("/v1/completions", json=body | {"ignore_eos": True}).json()["timings"] for body in bodies]
    plain_rate, encrypted_rate, bare_rate = map(statistics.median, (plain, encrypted, bare))
    transfer_ms, prefill_ms = (
        statistics.median(each[name] for each in timings) for name in ("transfer_ms", "prompt_ms")
    )
    print(
        f"{size / 1e6:.0f} MB of KV: {plain_rate:.2f} GB/s, "
        f"a bare socket {bare_rate:.2f} GB/s: {plain_rate / bare_rate:.0%}"
    )
    print(f"Encrypted: {encrypted_rate:.2f} GB/s, {encrypted_rate / plain_rate:.0%} of the plain rate")
    print(
        f"After a 1,024-token prefill of {prefill_ms:.0f} ms, the KV takes {transfer_ms:.1f} ms more: "
        f"{transfer_ms / prefill_ms:.2%}"
    )


if __name__ == "__main__":
    main(sys.argv[1])
