"""How long a worker takes to change its role under load, and whether any request notices: `make bench-flip`."""

import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import httpx

from baton.benchmarks.figures.server import baton_serve, driver_for
from baton.benchmarks.settings import TrafficSettings
from baton.benchmarks.traces import traffic_for

USERS, PAUSE_SECONDS = 8, 3.0


def main(model: str) -> None:
    seconds: dict[str, list[float]] = {"prefill": [], "decode": []}
    with baton_serve(model, "--decode", "2", "--num-speculative-tokens", "0") as server, ThreadPoolExecutor(1) as pool:
        driver, http = driver_for(server.url, model), httpx.Client(base_url=server.url, timeout=120)
        driver.warm_up()
        traffic = traffic_for(TrafficSettings(requests=48, length_spread=0.5))
        load = pool.submit(driver.run, traffic, USERS, lambda _observation: None)

        def flip(worker: str, role: str) -> None:
            began = time.perf_counter()
            http.post("/flip", params={"worker": worker, "role": role}).raise_for_status()
            seconds[role].append(time.perf_counter() - began)
            time.sleep(PAUSE_SECONDS)

        time.sleep(2 * PAUSE_SECONDS)
        while not load.done():
            decoders = [worker for worker in http.get("/cluster").json()["workers"] if worker["role"] == "decode"]
            busiest = max(decoders, key=lambda worker: worker["running"])
            if busiest["running"]:
                flip(busiest["id"], "prefill")
                flip(busiest["id"], "decode")
            time.sleep(0.1)
        run = load.result()
    for role, times in seconds.items():
        print(f"To {role}: median {statistics.median(times):.3f} s, worst {max(times):.3f} s, of {len(times)}")
    print(f"{run.requests} requests, with errors {run.errors}; longest ITL {run.itl and run.itl.max:.2f} s")
    if run.errors:
        raise SystemExit("requests failed")


if __name__ == "__main__":
    main(sys.argv[1])
