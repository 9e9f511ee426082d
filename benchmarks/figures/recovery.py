"""The pause that a client sees when its decode worker is killed, drained or frozen: `make bench-recovery`.

The pause is the longest inter-token latency of one stream, whose worker fails at a context of 200 tokens.
"""

import json
import random
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from itertools import pairwise
from typing import Any

import httpx

ROUNDS = 5
PROMPT_TOKENS, TOKENS_BEFORE_FAULT, ANSWER_TOKENS = 150, 50, 90
FAULTS = {"Killed": signal.SIGKILL, "Drained": signal.SIGTERM, "Frozen": signal.SIGSTOP}
START_SECONDS = 600.0


class Cluster(ExitStack):
    """A router and workers with no supervisor, whose restart of a failed worker would compete for the cores."""

    def __init__(self, model: str, worker_flags: tuple[str, ...] = ("--kv-cache-tokens", "2048")) -> None:
        super().__init__()
        self._worker_flags = worker_flags
        self._model = model
        self._state = self.enter_context(tempfile.TemporaryDirectory())
        self._processes: dict[int, subprocess.Popen[bytes]] = {}
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self._port = probe.getsockname()[1]
        self.http = self.enter_context(httpx.Client(base_url=f"http://127.0.0.1:{self._port}", timeout=120))

    def _start(self, *arguments: str) -> None:
        command = [sys.executable, "-m", "baton", *arguments, "--state-dir", self._state, "--log-level", "error"]
        process = self.enter_context(subprocess.Popen(command))
        self.callback(process.kill)
        self._processes[process.pid] = process

    def add_router(self) -> None:
        self._start("router", "--port", str(self._port))

    def add_workers(self, *roles: str) -> None:
        """Returns once the router lists all the workers that are running, and no others, as ready."""
        for role in roles:
            self._start("worker", role, self._model, *self._worker_flags)
        deadline, wanted = time.monotonic() + START_SECONDS, ["ready"] * (len(self._processes) - 1)
        while time.monotonic() < deadline and all(each.poll() is None for each in self._processes.values()):
            with suppress(httpx.TransportError):
                if [each["state"] for each in self._workers() if each["pid"] in self._processes] == wanted:
                    return
            time.sleep(0.2)
        raise SystemExit("the cluster did not start")

    def _workers(self) -> list[dict[str, Any]]:
        return list(self.http.get("/cluster").json()["workers"])

    def take_worker(self, worker_id: str) -> subprocess.Popen[bytes]:
        """Returns the worker's process, which the cluster no longer expects to be running."""
        return self._processes.pop(next(each["pid"] for each in self._workers() if each["id"] == worker_id))


def measure_pause(cluster: Cluster, prompt: list[int], fault: signal.Signals) -> float:
    body = {"prompt": prompt, "max_tokens": ANSWER_TOKENS, "seed": 1, "ignore_eos": True, "return_token_ids": True}
    tokens: list[int] = []
    times: list[float] = []
    with cluster.http.stream("POST", "/v1/completions", json=body | {"stream": True}) as reply:
        victim = cluster.take_worker(reply.raise_for_status().headers["x-baton-decode-worker"])
        for line in reply.iter_lines():
            if not line.startswith("data: {"):
                continue
            tokens += json.loads(line.removeprefix("data: "))["choices"][0]["token_ids"]
            if len(tokens) >= TOKENS_BEFORE_FAULT:
                times.append(time.perf_counter())
                if len(times) == 1:
                    victim.send_signal(fault)
    victim.kill()
    victim.wait()
    cluster.add_workers("decode")
    if tokens != cluster.http.post("/v1/completions", json=body).json()["choices"][0]["token_ids"]:
        raise SystemExit(f"{fault.name} changed the answer")
    return max(later - earlier for earlier, later in pairwise(times))


def main(model: str) -> None:
    rng = random.Random(0)
    with Cluster(model) as cluster:
        cluster.add_router()
        cluster.add_workers("prefill", "prefill", "decode", "decode")
        for name, fault in FAULTS.items():
            prompts = [rng.choices(range(2, 300), k=PROMPT_TOKENS) for _ in range(ROUNDS)]
            pauses = [measure_pause(cluster, prompt, fault) for prompt in prompts]
            print(f"{name}: median {statistics.median(pauses):.2f} s, worst {max(pauses):.2f} s, of {ROUNDS}")


if __name__ == "__main__":
    main(sys.argv[1])
