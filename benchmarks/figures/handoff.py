"""KV transfer against a bare socket, and how much of it a request waits for: `make bench-handoff`."""

import multiprocessing
import random
import socket
import statistics
import sys
import time

import httpx

from benchmarks.figures.server import baton_serve

ROUNDS, PIECE_BYTES = 15, 1 << 20


def _swallow(address: tuple[str, int], size: int) -> None:
    buffer = bytearray(PIECE_BYTES)
    with socket.create_connection(address) as connection:
        for _ in range(ROUNDS):
            left = size
            while left:
                left -= connection.recv_into(buffer, min(left, PIECE_BYTES))
            connection.sendall(b".")


def bare_seconds(connection: socket.socket, data: memoryview) -> float:
    """The data comes from memory, as KV does. The other side only reads it into one small buffer."""
    start = time.perf_counter()
    connection.sendall(data)
    connection.recv(1)
    return time.perf_counter() - start


def main(model: str) -> None:
    with baton_serve(model) as server, httpx.Client(base_url=server.url, timeout=None) as http:
        pair = {worker["role"]: worker["id"] for worker in http.get("/cluster").json()["workers"]}
        size = http.post("/transfer_probe", params=pair).raise_for_status().json()["bytes"]
        data, ours, bare = memoryview(b"\1" * size), [], []
        with socket.create_server(("127.0.0.1", 0)) as listener:
            reader = multiprocessing.Process(target=_swallow, args=(listener.getsockname(), size), daemon=True)
            reader.start()
            with listener.accept()[0] as connection:
                for _ in range(ROUNDS):
                    bare.append(size / bare_seconds(connection, data) / 1e9)
                    ours.append(size / http.post("/transfer_probe", params=pair).json()["seconds"] / 1e9)
        bodies = ({"prompt": random.choices(range(1000, 20_000), k=1024), "max_tokens": 2} for _ in range(5))
        timings = [http.post("/v1/completions", json=body | {"ignore_eos": True}).json()["timings"] for body in bodies]
    rates = statistics.median(ours), statistics.median(bare)
    waiting, reading = (statistics.median(each[name] for each in timings) for name in ("transfer_ms", "prompt_ms"))
    print(
        f"{size / 1e6:.0f} MB of KV: {rates[0]:.2f} GB/s, a bare socket {rates[1]:.2f} GB/s: {rates[0] / rates[1]:.0%}"
    )
    print(
        f"After a 1,024-token prefill of {reading:.0f} ms, the KV takes {waiting:.1f} ms more: {waiting / reading:.2%}"
    )


if __name__ == "__main__":
    main(sys.argv[1])
