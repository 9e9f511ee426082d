"""`baton bench transfer`: KV bandwidth between each pair of a running cluster's workers."""

import argparse
import statistics
from typing import Any

import httpx

from baton.benchmarks.settings import TransferSettings
from baton.benchmarks.tables import duration
from baton.cli.client import cluster_of, connect, error_message
from baton.cli.commands.bench.output import print_table, progress
from baton.cli.settings import ClientSettings
from baton.runtime.flags import read
from baton.runtime.startup import StartupError


def run(flags: argparse.Namespace) -> None:
    settings = read(TransferSettings, flags)
    rows, failures = [], []
    with connect(read(ClientSettings, flags), settings.admin_key) as http:
        ready = [worker for worker in cluster_of(http)["workers"] if worker["state"] == "ready"]
        pairs = [
            (sender, receiver)
            for sender in ready
            for receiver in ready
            if (sender["role"], receiver["role"]) == ("prefill", "decode") and sender["model"] == receiver["model"]
        ]
        if not pairs:
            raise StartupError("no model has both a prefill and a decode worker that is ready; start them first")
        with progress("timing pairs", len(pairs)) as finished:
            for pair in pairs:
                names = [f"{worker['id']} on {worker['host']}" for worker in pair]
                try:
                    rows.append([*names, *_measure(http, *pair, settings)])
                except StartupError as error:
                    failures.append(f"From {names[0]} to {names[1]}: {error}")
                finished()
    title = f"KV from pool to pool, {settings.rounds} transfers for each pair"
    print_table(
        title, ["Prefill", "Decode", "Tokens", "MB", "Median time", "Median GB/s", "Worst GB/s"], rows, failures
    )
    if failures:
        raise StartupError(f"{len(failures)} of {len(pairs)} pairs could not be measured")


def _measure(http: httpx.Client, sender: Any, receiver: Any, settings: TransferSettings) -> list[str]:
    def probe() -> Any:
        query = {"prefill": sender["id"], "decode": receiver["id"], "tokens": settings.tokens}
        if (reply := http.post("/transfer_probe", params=query)).status_code != 200:
            raise StartupError(error_message(reply))
        return reply.json()

    first = probe()  # this one is not timed, because it opens the connection and faults the memory in
    size = first["bytes"]
    seconds = [probe()["seconds"] for _ in range(settings.rounds)]
    speeds = (f"{size / each / 1e9:.2f}" for each in (statistics.median(seconds), max(seconds)))
    return [str(first["tokens"]), f"{size / 1e6:.1f}", duration(statistics.median(seconds)), *speeds]
