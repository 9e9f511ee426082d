"""`baton status`: a live table of the cluster."""

import argparse
import time
from contextlib import suppress
from typing import Any

import httpx
from rich import box
from rich.console import Console, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from baton.cli.client import cluster_of, connect, printable
from baton.cli.settings import ClientSettings, StatusSettings
from baton.runtime.flags import read
from baton.runtime.startup import StartupError, first_line

REFRESH_SECONDS = 1.0
_COLOURS = {"ready": "green", "draining": "yellow", "flipping": "yellow"}


def run(flags: argparse.Namespace) -> None:
    settings, console = read(StatusSettings, flags), Console()
    with connect(read(ClientSettings, flags), settings.admin_key) as http:
        cluster = cluster_of(http)
        if settings.once or not console.is_terminal:
            Console(width=None if console.is_terminal else 200).print(_table(cluster, None))
            return
        with suppress(KeyboardInterrupt), Live(_table(cluster, {}), console=console, auto_refresh=False) as live:
            updated_at = time.monotonic()
            while True:
                live.refresh()
                time.sleep(REFRESH_SECONDS)
                try:
                    before, cluster = cluster, cluster_of(http)
                except (httpx.HTTPError, StartupError) as error:
                    live.update(Text(f"{http.base_url} does not answer ({first_line(error)}); trying again", "red"))
                    continue
                seconds = time.monotonic() - updated_at
                updated_at = time.monotonic()
                live.update(_table(cluster, _throughputs(before, cluster, seconds)))


def _throughputs(before: Any, after: Any, seconds: float) -> dict[str, float]:
    """Returns each worker's prompt and output tokens per second, between two replies of `/cluster`."""

    def token_counts(cluster: Any) -> dict[str, int]:
        connected = (w for w in cluster["workers"] if w["state"] != "connecting")
        return {w["id"]: w["prompt_tokens_computed"] + w["tokens_generated"] for w in connected}

    earlier = token_counts(before)
    return {id_: (tokens - earlier[id_]) / seconds for id_, tokens in token_counts(after).items() if id_ in earlier}


def _table(cluster: Any, throughputs: dict[str, float] | None) -> RenderableType:
    workers = sorted(cluster["workers"], key=lambda w: (w["model"], w["role"] != "prefill", w["id"]))
    table = Table(box=box.SIMPLE_HEAD, collapse_padding=True, pad_edge=False)
    table.caption = f"{len(workers)} workers; {cluster['queued']} jobs queued at this router"
    for title in ("Model", "Role", "Worker", "Host", "State"):
        table.add_column(title, no_wrap=title not in ("Model", "Host"), overflow="fold")
    for title in ("Run", "Wait", "KV"):
        table.add_column(title, justify="right", no_wrap=True)
    if throughputs is not None:
        table.add_column("Tok/s", justify="right", no_wrap=True)
    for worker in workers:
        names = [Text(printable(worker[field])) for field in ("model", "role", "id", "host")]
        state = Text(printable(worker["state"]), _COLOURS.get(worker["state"], "red"))
        cells = [str(worker["running"]), str(worker["waiting"])]
        cells.append(f"{worker['kv_blocks_held'] / max(1, worker['kv_blocks_total']):.0%}")
        if throughputs is not None:
            cells.append(f"{throughputs[worker['id']]:.0f}" if worker["id"] in throughputs else "")
        table.add_row(*names, state, *cells)
    return table
