"""Makes a running `baton serve --autoscale` grow and shrink."""

import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import httpx

from tests.support.cluster import essence, request
from tests.support.engines import random_tokens
from tests.support.processes import is_alive, wait_for

# No prompt may ever wait, so any steady load needs a second prefill worker.
FLAGS = ["--autoscale", "--ttft-target", "0.0001", "--max-prefill", "2", "--max-decode", "1", "--max-workers", "3"]
FLAGS += ["--load-window", "3", "--scale-down-cooldown", "3"]


def ready(server, role):
    workers = httpx.get(f"{server.url}/cluster", timeout=60).json()["workers"]
    return [worker for worker in workers if (worker["role"], worker["state"]) == (role, "ready")]


def check_it_scales(server):
    enough = threading.Event()

    def load():
        for number in count():
            body = request(random_tokens(2000, number), max_tokens=2)
            essence([httpx.post(f"{server.url}/v1/completions", json=body, timeout=120).json()])
            if enough.is_set():
                return

    with ThreadPoolExecutor(1) as pool:
        loading = pool.submit(load)
        try:
            wait_for(lambda: len(ready(server, "prefill")) == 2 or loading.done(), "a second prefill worker", 180)
            pids = [worker["pid"] for worker in ready(server, "prefill")]
        finally:
            enough.set()
        loading.result()
    wait_for(lambda: sum(map(is_alive, pids)) == 1, "a prefill worker to leave")
    wait_for(lambda: "draining, with 0 jobs" in server.log.read_text(), "its last words")
    log = server.log.read_text()
    assert "scale the prefill pool from 1 to 2: " in log
    assert "scale the prefill pool from 2 to 1: " in log
