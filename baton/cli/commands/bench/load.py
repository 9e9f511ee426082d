"""`baton bench`: loads any OpenAI-compatible server."""

import argparse
from contextlib import suppress

from baton.benchmarks.load.client import Client
from baton.benchmarks.load.driver import Driver
from baton.benchmarks.results import Results, Run
from baton.benchmarks.settings import LoadSettings, OutputSettings, SweepSettings, TrafficSettings
from baton.benchmarks.traces import traffic_for
from baton.benchmarks.traffic import Conversation, describe, rate_of
from baton.cli.client import connect, first_model
from baton.cli.commands.bench.output import progress, reporting
from baton.cli.commands.bench.runs import check_any_answered, count_requests, open_loops
from baton.cli.settings import ClientSettings
from baton.protocol.settings import Targets
from baton.runtime.descriptors import allow_many_files
from baton.runtime.flags import read
from baton.runtime.startup import StartupError

USERS, REQUESTS = 8, 32


def run(flags: argparse.Namespace) -> None:
    wanted, load, targets = read(TrafficSettings, flags), read(LoadSettings, flags), read(Targets, flags)
    search, output = read(SweepSettings, flags), read(OutputSettings, flags)
    traffic = traffic_for(wanted, max(REQUESTS, 2 * max(load.users, default=0)))
    if len(traffic) < max(load.users, default=0):
        raise StartupError(f"{len(traffic)} requests cannot keep {max(load.users)} users busy; raise --requests")
    if load.users and (wanted.rate or search.sweep):
        raise StartupError("--users send as fast as they are answered; leave out --users, or --rate and --sweep")
    closed = load.users or (() if wanted.rate or wanted.trace or search.sweep else (min(USERS, len(traffic)),))
    opened = None if closed else open_loops(traffic, wanted, search, targets)
    allow_many_files()
    with reporting(output) as reported:
        url, model, is_simulated = _look_at(read(ClientSettings, flags), load)
        client = Client(url, load, model, chats=load.api == "chat" or (load.api == "auto" and wanted.turns > 1))
        driver = Driver(client, targets, wanted.think_seconds, load.readers)

        def one(traffic: list[Conversation], users: int | None = None) -> Run:
            what = f"{users} at once" if users else f"{rate_of(traffic) or 0:.3g}/s"
            with progress(what, count_requests(traffic)) as finished:
                return driver.run(traffic, users, lambda _: finished())

        driver.warm_up()
        what = describe(wanted) + (f", beside {load.readers} readers" if load.readers else "")
        results = Results(
            label=output.label or model, simulated=is_simulated, model=model, traffic=what, targets=targets
        )
        reported.append(results)
        for each in opened(one) if opened else (one(traffic, users) for users in closed):
            results.add(each)
    check_any_answered([results])


def _look_at(settings: ClientSettings, load: LoadSettings) -> tuple[str, str, bool]:
    """The server's URL, the model's name, and whether simulated workers serve it."""
    with connect(settings, next(iter(load.api_key), None)) as http:
        model, is_simulated = load.model or first_model(http), False
        with suppress(ValueError, LookupError, TypeError):  # not every server lists its models
            cards = http.get("/v1/models").json()["data"]
            is_simulated = any(card["id"] == model and card["simulated"] for card in cards if "simulated" in card)
        return str(http.base_url).rstrip("/"), model, is_simulated
