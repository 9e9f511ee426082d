"""Latency and memory as prompts get longer and users more, on a fresh server for each point: `make bench-growth`."""

import sys

from rich.console import Console
from rich.table import Table

from baton.benchmarks.figures.server import baton_serve, driver_for, resident_bytes
from baton.benchmarks.results import Run
from baton.benchmarks.settings import TrafficSettings
from baton.benchmarks.tables import duration
from baton.benchmarks.traffic import synthetic


def point(model: str, users: int, input_tokens: int, output_tokens: int) -> tuple[Run, list[str]]:
    """Measures one point, at which each user sends one request. Returns the run and its cells of the table."""
    with baton_serve(model) as server:
        driver = driver_for(server.url, model)
        driver.warm_up()
        before = resident_bytes(server.pid)
        traffic = synthetic(TrafficSettings(requests=users, input_tokens=input_tokens, output_tokens=output_tokens))
        run, after = driver.run(traffic, users), resident_bytes(server.pid)
    if run.errors or not (run.ttft and run.itl):
        raise SystemExit(f"requests failed: {run.errors}")
    times = map(duration, (run.ttft.p50, run.itl.p50, run.itl.p99))
    return run, [*times, f"{after / 1e9:.2f} GB", f"{(after - before) / 1e6:.0f} MB"]


def main(model: str) -> None:
    columns = "TTFT, p50", "ITL, p50", "ITL, p99", "Memory", "Grown by"
    by_prompt, by_users = Table("Prompt", "Prefill tokens/s", *columns), Table("Users", "Output tokens/s", *columns)
    for tokens in (800, 2000, 4000, 8000):
        run, cells = point(model, 1, tokens, 64)
        by_prompt.add_row(str(tokens), f"{run.prefill_tokens_per_second:.0f}", *cells)
    for users in (16, 48, 160):
        run, cells = point(model, users, 128, 128)
        by_users.add_row(str(users), f"{run.output_tokens_per_second:.0f}", *cells)
    Console(width=160).print(by_prompt, by_users)


if __name__ == "__main__":
    main(sys.argv[1])
