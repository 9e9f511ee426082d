"""Time and memory as prompts grow and as users do, on a fresh server for each point: `make bench-growth`."""

import sys

from rich.console import Console
from rich.table import Table

from baton.benchmarks.figures.server import baton_serve, driver_for, resident_bytes
from baton.benchmarks.results import Run
from baton.benchmarks.settings import TrafficSettings
from baton.benchmarks.tables import duration
from baton.benchmarks.traffic import synthetic


def point(model: str, users: int, input_tokens: int, output_tokens: int) -> tuple[Run, list[str]]:
    """Each user asks once."""
    with baton_serve(model) as server:
        driver = driver_for(server.url, model)
        driver.warm_up()
        before = resident_bytes(server.pid)
        traffic = synthetic(TrafficSettings(requests=users, input_tokens=input_tokens, output_tokens=output_tokens))
        run, after = driver.run(traffic, users), resident_bytes(server.pid)
    if run.errors or not (run.first_token and run.gap):
        raise SystemExit(f"requests failed: {run.errors}")
    times = map(duration, (run.first_token.p50, run.gap.p50, run.gap.p99))
    return run, [*times, f"{after / 1e9:.2f} GB", f"{(after - before) / 1e6:.0f} MB"]


def main(model: str) -> None:
    columns = "First token, p50", "Gap, p50", "Gap, p99", "Memory", "Grown by"
    prompts, crowds = Table("Prompt", "Prefill tokens/s", *columns), Table("Users", "Output tokens/s", *columns)
    for tokens in (800, 2000, 4000, 8000):
        run, cells = point(model, 1, tokens, 64)
        prompts.add_row(str(tokens), f"{run.prefill_tokens_per_second:.0f}", *cells)
    for users in (16, 48, 160):
        run, cells = point(model, users, 128, 128)
        crowds.add_row(str(users), f"{run.output_tokens_per_second:.0f}", *cells)
    Console(width=160).print(prompts, crowds)


if __name__ == "__main__":
    main(sys.argv[1])
