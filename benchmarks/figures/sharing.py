"""Measures how tenants and batches share a cluster: `make bench-sharing`. ARGS may be `flood` or `batch`."""

import asyncio
import json
import os
import random
import secrets
import sys
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from itertools import pairwise

import httpx
import numpy as np
import uvloop

from baton.benchmarks.figures.server import baton_serve
from baton.benchmarks.load.client import Client
from baton.benchmarks.results import Observation
from baton.benchmarks.settings import LoadSettings
from baton.benchmarks.traffic import Piece, text_of
from baton.worker.batch_policy import QUIET_SECONDS

SEATS, FLOOD_USERS = 16, 200
INPUT_TOKENS, OUTPUT_TOKENS = 128, 64
MEASURED_REQUESTS, MEASURED_TOKENS, LONGEST_PAUSE = 40, 16, 0.4
BATCH_LINES, ROUNDS = 128, 3


def new_prompt() -> str:
    return text_of([Piece("", INPUT_TOKENS)], secrets.token_hex(8))


class Tenant:
    def __init__(self, url: str, model: str, key: str) -> None:
        self._client = Client(url, LoadSettings(api_key=(key,), temperature=0), model, chats=False)
        self._http = httpx.Client(base_url=f"{url}/v1", headers={"authorization": f"Bearer {key}"}, timeout=60)

    async def user(self, lengths: list[int], longest_pause: float = 0.0) -> list[Observation]:
        """Sends a request for each length, one after the other."""
        observations, pauses = [], random.Random(0)
        async with self._client.session() as http:
            for length in lengths:
                await asyncio.sleep(pauses.uniform(0, longest_pause))
                observations.append(observed := Observation(time.perf_counter()))
                await self._client.ask(http, [{"role": "user", "content": new_prompt()}], length, observed)
                if observed.error:
                    raise SystemExit(f"a request failed: {observed.error}")
        return observations

    async def p90s(self) -> np.ndarray:
        """Returns the 90th percentiles of one user's TTFT and ITL, in milliseconds."""
        observed = await self.user([MEASURED_TOKENS] * MEASURED_REQUESTS, LONGEST_PAUSE)
        gaps = [later - earlier for each in observed for earlier, later in pairwise(each.times)]
        return 1000 * np.array([np.quantile(x, 0.9) for x in ([e.times[0] - e.planned for e in observed], gaps)])

    @asynccontextmanager
    async def busy(self, users: int) -> AsyncIterator[None]:
        lengths = random.Random(0)  # They differ, so that the requests do not all end together.
        sizes = range(OUTPUT_TOKENS, 4 * OUTPUT_TOKENS)
        tasks = [asyncio.create_task(self.user(lengths.choices(sizes, k=1000))) for _ in range(users)]
        await asyncio.sleep(4)
        yield
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)

    def start_batch(self, lines: int) -> str:
        body = {"max_tokens": OUTPUT_TOKENS, "ignore_eos": True, "temperature": 0}
        requests = ({"custom_id": str(n), "body": body | {"prompt": new_prompt()}} for n in range(lines))
        files = {"file": "\n".join(map(json.dumps, requests)).encode()}
        file = self._http.post("/files", files=files, data={"purpose": "batch"}).raise_for_status().json()
        fields = {"input_file_id": file["id"], "endpoint": "/v1/completions", "completion_window": "24h"}
        return str(self._http.post("/batches", json=fields).raise_for_status().json()["id"])

    def end_batch(self, batch: str, cancel: bool = False) -> int:
        """Waits for its end, and returns how many lines it has answered."""
        if cancel:
            self._http.post(f"/batches/{batch}/cancel").raise_for_status()
        while (now := self._http.get(f"/batches/{batch}").json())["status"] not in ("completed", "cancelled"):
            time.sleep(0.1)
        return int(now["request_counts"]["completed"])


def report(name: str, unit: str, pairs: list[tuple[float, float]]) -> None:
    (first, second), ratios = np.median(pairs, axis=0), sorted(b / a for a, b in pairs)
    rounds = ", ".join(f"{ratio:.2f}" for ratio in ratios)
    print(f"{name}: {second:.1f} against {first:.1f} {unit}; ratio {np.median(ratios):.2f} ({rounds})", flush=True)


async def flood(measured: Tenant, other: Tenant) -> None:
    async def ttft_beside(users: int) -> float:
        async with other.busy(users):
            return float((await measured.p90s())[0])

    pairs = [(await ttft_beside(SEATS - 1), await ttft_beside(FLOOD_USERS)) for _ in range(ROUNDS)]
    report("p90 TTFT during a flood, against a full cluster with no queue", "ms", pairs)


async def batch(measured: Tenant, other: Tenant) -> None:
    throughputs, latencies, tokens = [], [], BATCH_LINES * OUTPUT_TOKENS
    for _ in range(ROUNDS):
        began, users = time.perf_counter(), 2 * SEATS
        await asyncio.gather(*(other.user([OUTPUT_TOKENS] * (BATCH_LINES // users)) for _ in range(users)))
        top = tokens / (time.perf_counter() - began)
        await asyncio.sleep(QUIET_SECONDS + 0.5)
        began = time.perf_counter()
        answered = other.end_batch(other.start_batch(BATCH_LINES))
        throughputs.append((top, answered * OUTPUT_TOKENS / (time.perf_counter() - began)))
        alone, running = await measured.p90s(), other.start_batch(20 * BATCH_LINES)
        latencies.append((alone, await measured.p90s()))
        print(f"Beside the user, the batch answered {other.end_batch(running, cancel=True)} lines.", flush=True)
    report("A batch alone, against interactive requests that fill the cluster", "tokens/s", throughputs)
    for index, name in enumerate(("TTFT", "ITL")):
        report(f"p90 {name} during a batch, against none", "ms", [(a[index], b[index]) for a, b in latencies])


def main(model: str, *names: str) -> None:
    os.environ["BATON_API_KEY"] = "measured,other"
    with baton_serve(model, "--max-num-seqs", str(SEATS)) as server:
        tenants = Tenant(server.url, model, "measured"), Tenant(server.url, model, "other")
        uvloop.run(tenants[0].user([MEASURED_TOKENS] * 3))
        for case in (flood, batch):
            if case.__name__ in names or not names:
                uvloop.run(case(*tenants))


if __name__ == "__main__":
    main(*sys.argv[1:])
