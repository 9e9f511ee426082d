"""The latency that storing a response adds, and how a chain of responses grows in the store: `make bench-store`."""

import argparse
import sqlite3
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from typing import Any

import httpx
from redis import Redis
from rich.console import Console
from rich.table import Table

from baton.benchmarks.figures.server import baton_serve

PAIRS, TURNS = 200, 200


def added_milliseconds(http: httpx.Client) -> tuple[float, float]:
    """Returns the median time of a one-token request that is not stored, and the median time that storing adds."""

    def milliseconds(store: bool) -> float:
        start = time.perf_counter()
        http.post("/v1/responses", json={"input": "Hello", "max_output_tokens": 1, "store": store}).raise_for_status()
        return 1000 * (time.perf_counter() - start)

    # The two requests of a pair take turns at going first.
    pairs = [{store: milliseconds(store) for store in (n % 2 == 0, n % 2 == 1)} for n in range(PAIRS)]
    not_stored = statistics.median(pair[False] for pair in pairs)
    return not_stored, statistics.median(pair[True] - pair[False] for pair in pairs)


def chain_growth(http: httpx.Client, size: Callable[[], int]) -> dict[int, int]:
    """Returns the bytes that the store has grown by after each quarter of a chain, by the number of turns."""
    before, previous, sizes = size(), None, {}
    for turn in range(1, TURNS + 1):
        body = {"input": f"Say {turn}.", "max_output_tokens": 4, "previous_response_id": previous}
        previous = http.post("/v1/responses", json=body).raise_for_status().json()["id"]
        if turn % (TURNS // 4) == 0:
            sizes[turn] = size() - before
    return sizes


def _sqlite_bytes(path: str) -> int:
    with closing(sqlite3.connect(path)) as db:
        return int(db.execute("SELECT page_count * page_size FROM pragma_page_count, pragma_page_size").fetchone()[0])


def _redis_bytes(url: str) -> int:
    client: Any = Redis.from_url(url)
    return sum(client.memory_usage(key, samples=0) for key in client.scan_iter("baton:*"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--redis", metavar="URL", help="also measure this Redis, which is written to")
    flags = parser.parse_args()
    table = Table("Store", "Not stored", "Storing adds", "KiB after each quarter of the chain", title=flags.model)
    with tempfile.TemporaryDirectory() as folder:
        stores = {"SQLite": (f"sqlite:{folder}/store", lambda: _sqlite_bytes(f"{folder}/store"))}
        if flags.redis:
            stores["Redis"] = flags.redis, lambda: _redis_bytes(flags.redis)
        for name, (url, size) in stores.items():
            with baton_serve(flags.model, "--store", url) as server, httpx.Client(base_url=server.url) as http:
                plain, added = added_milliseconds(http)
                growth = ", ".join(f"{turns}: {count >> 10}" for turns, count in chain_growth(http, size).items())
            table.add_row(name, f"{plain:.1f} ms", f"{added:.2f} ms", growth)
    Console().print(table)


if __name__ == "__main__":
    main()
