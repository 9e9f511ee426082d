"""The throughput and the added latency of one router process, in front of simulated workers: `make bench-router`."""

import secrets
import socket
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from urllib.parse import urlsplit

import msgspec
import psutil
import zmq

from baton.benchmarks.figures.server import Server, baton_serve, driver_for, family_of
from baton.benchmarks.results import Observation
from baton.benchmarks.settings import TrafficSettings
from baton.benchmarks.simulation.profile import Profile, Timing
from baton.benchmarks.traffic import Piece, synthetic, text_of, tokens_of
from baton.protocol.jobs import Job, SamplingParams, Token
from baton.protocol.messages import Decode, Hello, Report
from baton.protocol.workers import WorkerInfo
from baton.runtime.descriptors import allow_many_files

STREAMS, TOKENS = 1000, 256
STEP_SECONDS = 0.1
"""Steps are slow enough for the router to keep up. If it fell behind, it would send chunks together, which is cheaper.
"""
IDLE_REQUESTS, IDLE_TOKENS, PAUSE_SECONDS = 500, 32, 0.005


@contextmanager
def simulated(model: str, step_seconds: float) -> Iterator[Server]:
    profile = Profile(model, Timing(step_seconds), 1 << 20, 1, 8192, STREAMS, 8192)
    with tempfile.NamedTemporaryFile(suffix=".json") as file:
        file.write(msgspec.json.encode(profile))
        file.flush()
        with baton_serve(model, "--simulate", file.name) as server:
            yield server


def busy(model: str) -> str:
    """Measures the router's CPU time for each chunk, with many streams at once."""
    with simulated(model, STEP_SECONDS) as server:
        router = next(process for process in family_of(server.pid) if process.cmdline()[-1] == "router")
        driver = driver_for(server.url, f"{model}-simulated")
        observations: list[Observation] = []
        driver.warm_up()
        before = _cpu_seconds(router)
        run = driver.run(
            synthetic(TrafficSettings(requests=STREAMS, output_tokens=TOKENS)), STREAMS, observations.append
        )
        seconds, memory = _cpu_seconds(router) - before, router.memory_info().rss
    if run.errors or run.itl is None:
        raise SystemExit(f"requests failed: {run.errors}")
    chunks = sum(len(each.times) for each in observations)
    return (
        f"{STREAMS} streams from simulated workers: {chunks} chunks in {seconds:.1f} s of the router's CPU, "
        f"{chunks / seconds:,.0f} for each second; ITL of {1000 * run.itl.p50:.0f} ms at the median and "
        f"{1000 * run.itl.p99:.0f} ms at p99; {memory / 1e6:.0f} MB"
    )


def _cpu_seconds(process: psutil.Process) -> float:
    return sum(process.cpu_times()[:2])


def idle(model: str) -> str:
    """Measures the router's added latency, by sending the same short jobs through it and straight to the worker."""
    through, direct = [], []
    with simulated(model, 0) as server, ExitStack() as stack:
        url = urlsplit(server.url)
        client = stack.enter_context(socket.create_connection((url.hostname, url.port)))
        control: zmq.Socket[bytes] = stack.enter_context(zmq.Context.instance().socket(zmq.DEALER))
        listed = (
            msgspec.json.decode(each.read_bytes(), type=WorkerInfo) for each in server.state.glob("workers/*.json")
        )
        worker = next(each for each in listed if each.role == "decode")
        control.connect(worker.address)
        for number in range(IDLE_REQUESTS):
            through.append(_first_token(client, text_of([Piece(str(number), IDLE_TOKENS)], "")))
            time.sleep(PAUSE_SECONDS)
        control.send(msgspec.msgpack.encode(Hello(worker.id)))
        for number in range(IDLE_REQUESTS):
            direct.append(_first_token_from_worker(control, list(tokens_of([Piece(str(number), IDLE_TOKENS)], ""))))
            time.sleep(PAUSE_SECONDS)
    whole, worker_alone = (1000 * statistics.median(each) for each in (through, direct))
    return (
        f"Idle, with a simulated worker whose steps take no time: a first token after {whole:.2f} ms, and after "
        f"{worker_alone:.2f} ms without the router, which so adds {whole - worker_alone:.2f} ms"
    )


def _first_token(client: socket.socket, prompt: str) -> float:
    body = msgspec.json.encode({"prompt": prompt, "max_tokens": 2, "ignore_eos": True, "stream": True})
    request = b"POST /v1/completions HTTP/1.1\r\nhost: baton\r\ncontent-length: %d\r\n\r\n%b" % (len(body), body)
    start, reply = time.perf_counter(), b""
    client.sendall(request)
    while b"data: {" not in reply:
        reply += client.recv(1 << 16)
    seconds = time.perf_counter() - start
    while not reply.endswith(b"\r\n0\r\n\r\n"):
        reply += client.recv(1 << 16)
    return seconds


def _first_token_from_worker(control: zmq.Socket[bytes], prompt: list[int]) -> float:
    job = Job(secrets.token_hex(8), prompt, SamplingParams(0, 2))
    offer = msgspec.msgpack.encode(Decode(job))
    times: list[float] = []
    start = time.perf_counter()
    control.send(offer)
    while len(times) < job.sampling.max_tokens:
        events = msgspec.msgpack.decode(control.recv(), type=Report).events
        times += [time.perf_counter() for event in events if isinstance(event, Token)]
    return times[0] - start


if __name__ == "__main__":
    allow_many_files()
    print(idle(sys.argv[1]), flush=True)
    print(busy(sys.argv[1]))
