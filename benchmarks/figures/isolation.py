"""Measures how one tenant's costly requests affect another tenant's latency: `make bench-isolation`.

ARGS may name the cases to run, by any part of their names. The exit status is 1 if a target is missed.
"""

import math
import os
import socket
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.client import HTTPException, HTTPResponse
from itertools import count
from pathlib import Path

import httpx
import psutil
import torch
from transformers import AutoTokenizer

from baton.benchmarks.figures.costly_requests import HELLO, Costly, known_faults, near_limits
from baton.benchmarks.figures.random_checkpoint import write_checkpoint
from baton.benchmarks.figures.server import Server, baton_serve, family_of

CONCURRENCY, HOLD_SECONDS = 10, 5.0
MAX_ITL_SECONDS, MAX_EXTRA_TTFT_SECONDS, MAX_ROUTER_BYTES, CAP_BYTES = 0.5, 1.0, 1.5e9, 6e9
NOISE_SECONDS, NOISE_BYTES = 0.2, 30e6
"""Each case runs at a tenth of its limit and at the whole limit, to check that its cost grows linearly.

The figures at a tenth count as at least these, which are noise. The memory at a tenth also counts as at least that of
the request bodies and their text, since small requests may finish without overlapping.
"""
SIZES = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 4, "num_attention_heads": 4}


@dataclass
class Measurement:
    """What the bystander and the memory sampler recorded while one case ran."""

    gaps: list[float] = field(default_factory=lambda: [0.0])
    first_tokens: list[float] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)
    statuses: set[int | None] = field(default_factory=set)
    seconds: float = 0.0
    sent_bytes: int = 0


class Bystander:
    """The other tenant. It streams without a pause, and sends requests with JSON schemas that are all new."""

    def __init__(self, url: str) -> None:
        self._http = httpx.Client(base_url=url, headers={"authorization": "Bearer bystander"}, timeout=120)
        self._numbers = count()

    def stream(self, measured: Measurement, done: threading.Event) -> None:
        body = {"prompt": "Once", "max_tokens": 8000, "ignore_eos": True, "stream": True, "return_token_ids": True}
        with self._http.stream("POST", "/v1/completions", json=body) as reply:
            last = math.inf
            for line in filter(None, reply.raise_for_status().iter_lines()):
                if line.startswith('data: {"error"'):
                    raise SystemExit(f"the other tenant's stream failed: {line}")
                measured.gaps.append((now := time.monotonic()) - last)
                last = now
                if done.is_set():
                    return

    def ask(self, measured: Measurement, done: threading.Event) -> None:
        schema = {"type": "object", "properties": {f"field_{next(self._numbers)}": {"type": "integer"}}}
        body, began = {"messages": HELLO, "max_tokens": 1, "structured_outputs": {"json": schema}}, time.monotonic()
        self._http.post("/v1/chat/completions", json=body).raise_for_status()
        measured.first_tokens.append(time.monotonic() - began)
        done.wait(0.1)


class Bench:
    def __init__(self, server: Server) -> None:
        self._url, self._bystander = httpx.URL(server.url), Bystander(server.url)
        self._server = server
        self.processes = psutil.Process(server.pid).children()
        self._router = next(each for each in self.processes if "router" in each.cmdline())

    def _sample_memory(self, measured: Measurement, done: threading.Event) -> None:
        """Samples the router's memory: the RSS of the router and its fork server, plus each sandbox's private pages."""
        size = 0
        for process in family_of(self._router.pid):
            with suppress(psutil.Error):
                is_sandbox = process.ppid() not in (self._server.pid, self._router.pid)
                size += process.memory_full_info().uss if is_sandbox else process.memory_info().rss
        measured.sizes.append(size)
        if size + sum(each.memory_info().rss for each in self.processes if each != self._router) > CAP_BYTES:
            for process in family_of(self._server.pid):
                process.kill()
            raise SystemExit(f"the server passed its cap of {CAP_BYTES / 1e9:g} GB")
        done.wait(0.1)

    @contextmanager
    def measuring(self) -> Iterator[Measurement]:
        measured, done = Measurement(), threading.Event()

        def repeat(work: Callable[[Measurement, threading.Event], None]) -> None:
            while not done.is_set():
                work(measured, done)

        with ThreadPoolExecutor(3) as threads:
            running = [
                threads.submit(repeat, each)
                for each in (self._bystander.stream, self._bystander.ask, self._sample_memory)
            ]
            try:
                time.sleep(0.2)
                yield measured
                time.sleep(0.3)
            finally:
                done.set()
            for each in running:
                each.result()

    def send(self, request: Costly) -> Measurement:
        data = request.as_bytes("costly")
        with self.measuring() as measured, ThreadPoolExecutor(CONCURRENCY) as threads:
            began = time.monotonic()
            measured.statuses = set(threads.map(lambda _: self._send_one(data, request), range(CONCURRENCY)))
            measured.seconds, measured.sent_bytes = time.monotonic() - began, CONCURRENCY * len(data)
        return measured

    def _send_one(self, data: bytes, request: Costly) -> int | None:
        waits = request.behaviour == "reads"
        with socket.create_connection((self._url.host, self._url.port), 300 if waits else HOLD_SECONDS) as connection:
            with suppress(OSError):  # it may be refused before all of it is sent
                connection.sendall(data)
            if request.behaviour == "never reads":
                time.sleep(3 * HOLD_SECONDS)
                return None
            with suppress(OSError, HTTPException), HTTPResponse(connection) as reply:
                reply.begin()
                while reply.read(1 << 20):
                    pass
                return reply.status
        return None


def misses_of(request: Costly, measured: Measurement, baseline_ttft: float, tenth: Measurement | None) -> list[str]:
    if request.status:
        has_expected_status = measured.statuses == {request.status}
    else:
        has_expected_status = measured.statuses <= {200, 400, 429, 431, None}
    checks = {
        "gap": max(measured.gaps) < MAX_ITL_SECONDS,
        "first token": max(measured.first_tokens) - baseline_ttft < MAX_EXTRA_TTFT_SECONDS,
        "memory": max(measured.sizes) < MAX_ROUTER_BYTES,
        "status": has_expected_status,
    }
    if tenth:
        checks["growth of time"] = measured.seconds < 12 * max(tenth.seconds, NOISE_SECONDS)
        checks["growth of memory"] = _growth(measured) < 12 * max(_growth(tenth), NOISE_BYTES, 2 * tenth.sent_bytes)
    return [name for name, is_met in checks.items() if not is_met]


def _growth(measured: Measurement) -> int:
    return max(measured.sizes) - measured.sizes[0]


def run(bench: Bench, letter_a: int, case_names: list[str]) -> bool:
    for _ in range(2):  # the first warms up
        with bench.measuring() as alone:
            time.sleep(2)
    baseline_ttft, is_met = statistics.median(alone.first_tokens), True
    print(
        f"Alone: gaps up to {max(alone.gaps):.2f} s, first token {baseline_ttft:.2f} s, {max(alone.sizes) / 1e6:.0f} MB"
    )
    print(f"{'Ten at once':34}{'Status':>10}{'Gap':>6}{'First':>7}{'MB':>6}{'Seconds':>9}   At a tenth")
    faults, tenths, wholes = known_faults(letter_a), near_limits(0.1), near_limits(1)
    for name in [*faults, *wholes]:
        if case_names and not any(part.lower() in name.lower() for part in case_names):
            continue
        tenth = bench.send(tenths[name]()) if name in tenths else None
        request = faults.get(name) or wholes[name]()
        measured = bench.send(request)
        misses = misses_of(request, measured, baseline_ttft, tenth)
        if not all(each.is_running() for each in bench.processes):
            misses.append("a process died")
        statuses = ",".join(str(each or "-") for each in measured.statuses)
        line = f"{name:34}{statuses:>10}{max(measured.gaps):6.2f}{max(measured.first_tokens):7.2f}"
        line += f"{max(measured.sizes) / 1e6:6.0f}{measured.seconds:9.1f}"
        if tenth:
            line += f"   {tenth.seconds:.1f} s; +{_growth(tenth) / 1e6:.0f} MB, against +{_growth(measured) / 1e6:.0f}"
        if misses:
            line += f"   MISSES: {', '.join(misses)}"
        print(line, flush=True)
        is_met &= not misses
    return is_met


def main(model: str, *case_names: str) -> None:
    """Serves the model's tokenizer and template on small random weights, so that the model is not the bottleneck."""
    tokenizer = AutoTokenizer.from_pretrained(model)
    os.environ["BATON_API_KEY"] = "costly,bystander"
    with tempfile.TemporaryDirectory() as folder:
        sizes = SIZES | {"vocab_size": len(tokenizer), "max_position_embeddings": 8192}
        tokenizer.save_pretrained(write_checkpoint(Path(folder), sizes, torch.bfloat16, torch.device("cpu")))
        with baton_serve(folder, "--trust-request-chat-template", "--kv-cache-tokens", "131072") as server:
            is_met = run(Bench(server), tokenizer.encode("a", add_special_tokens=False)[0], list(case_names))
    sys.exit(int(not is_met))


if __name__ == "__main__":
    main(*sys.argv[1:])
