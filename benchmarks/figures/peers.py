"""Baton against other servers, in one run on the same cores: `make bench-peers`.

All servers are started first, and all but the one being measured are frozen. They take turns, so that
a machine whose speed drifts favours none. Baton runs without speculation, which would gain from the loops that
random prompts lead a small model into.
"""

import argparse
import os
import socket
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import NamedTuple

import httpx
import psutil
from rich.console import Console
from rich.table import Table

from baton.benchmarks.figures.server import baton_serve, driver_for, family_of
from baton.benchmarks.load.client import ENDED_EARLY
from baton.benchmarks.plots import bars
from baton.benchmarks.results import GOOD_SHARE, Observation, Run
from baton.benchmarks.settings import TrafficSettings
from baton.benchmarks.traces import traffic_for
from baton.benchmarks.traffic import Conversation, at_rate
from baton.protocol.settings import Targets

BATON, UNSPLIT = "Baton", "--prefill 0"
TARGETS = Targets(ttft_target=5, itl_target=0.25)


class Contender(NamedTuple):
    name: str
    url: str
    model: str
    pid: int
    is_int8: bool = False
    workers: int = 0
    """If it is Baton."""


class Work(NamedTuple):
    users: int
    requests: int
    input_tokens: int
    output_tokens: int
    readers: int = 0


class Row(NamedTuple):
    name: str
    work: Work
    figure: Callable[[Run], float | None]
    is_int8: bool = False
    is_a_time: bool = False


ONE_USER, MIXED = Work(1, 1, 128, 128), Work(1, 3, 1024, 2, readers=4)
ROWS = (
    Row("One user, tokens/s", ONE_USER, lambda run: run.stream_tokens_per_second),
    Row("Prefill of 1,024, tokens/s", Work(1, 3, 1024, 2), lambda run: run.prefill_tokens_per_second),
    Row("16 users, output tokens/s", Work(16, 32, 128, 128), lambda run: run.output_tokens_per_second),
    Row("Readers' p99 gap, s", MIXED, lambda run: run.reader_gap.p99 if run.reader_gap else None, is_a_time=True),
    Row("Readers' longest gap, s", MIXED, lambda run: run.reader_gap.max if run.reader_gap else None, is_a_time=True),
    Row("First token beside them, s", MIXED, lambda run: run.first_token.p50 if run.first_token else None, False, True),
    Row("One user at 8 bits, tokens/s", ONE_USER, lambda run: run.stream_tokens_per_second, is_int8=True),
)


@contextmanager
def peer(name: str, model: str, command: str, is_int8: bool) -> Iterator[Contender]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    with subprocess.Popen(["sh", "-c", command], env=os.environ | {"PORT": str(port)}, stdout=sys.stderr) as process:
        try:
            while not _answers(url):
                if process.poll() is not None:
                    raise SystemExit(f"{name} ended before it listened on $PORT")
                time.sleep(1)
            yield Contender(name, url, model, process.pid, is_int8)
        finally:
            _each(process.pid, psutil.Process.kill)


def _answers(url: str) -> bool:
    with suppress(httpx.HTTPError):
        return httpx.get(f"{url}/v1/models").is_success
    return False


def _each(pid: int, action: Callable[[psutil.Process], None]) -> None:
    for process in family_of(pid):
        with suppress(psutil.NoSuchProcess):
            action(process)


@contextmanager
def its_turn(contender: Contender) -> Iterator[None]:
    _each(contender.pid, psutil.Process.resume)
    if contender.workers:
        time.sleep(1)  # for its old connections to time out
        while [each["state"] for each in httpx.get(f"{contender.url}/cluster").json()["workers"]] != [
            "ready"
        ] * contender.workers:
            time.sleep(0.1)
    driver_for(contender.url, contender.model).warm_up()
    yield
    _each(contender.pid, psutil.Process.suspend)


def measure(contender: Contender, work: Work) -> Run | None:
    settings = TrafficSettings(requests=work.requests, input_tokens=work.input_tokens, output_tokens=work.output_tokens)
    driver = driver_for(contender.url, contender.model, readers=work.readers)
    with its_turn(contender):
        run = driver.run(traffic_for(settings), work.users, _forgive)
    if run.errors or run.output_tokens < work.requests * work.output_tokens:
        print(f"{contender.name} made {run.output_tokens} tokens of {work}, with errors {run.errors}", flush=True)
    # Short answers would make a throughput look worse than it is. They do no harm to the other figures.
    is_fair = work.users == 1 or run.output_tokens >= GOOD_SHARE * work.requests * work.output_tokens
    return run if is_fair else None


def _forgive(seen: Observation) -> None:
    """Ollama drops an answer that repeats itself. What it had made by then counts."""
    seen.error = None if seen.error == ENDED_EARLY else seen.error


class _TooManyMissed(Exception):
    pass


def passes(contender: Contender, traffic: list[Conversation], rate: float) -> bool:
    """A run ends as soon as it cannot pass."""
    outcomes: list[bool] = []

    def finished(seen: Observation) -> None:
        _forgive(seen)
        outcomes.append(seen.meets(TARGETS))
        if len(traffic) - outcomes.count(False) < GOOD_SHARE * len(traffic):
            raise _TooManyMissed

    with its_turn(contender):
        try:
            driver_for(contender.url, contender.model).run(at_rate(traffic, rate), None, finished)
        except* _TooManyMissed:
            time.sleep(5)  # for what was abandoned to end
    print(f"{contender.name} at {rate:g}/s: {outcomes.count(False)} of {len(outcomes)} missed", flush=True)
    return outcomes.count(True) >= GOOD_SHARE * len(traffic)


def start(flags: argparse.Namespace, stack: ExitStack) -> list[Contender]:
    contenders = []

    def add(contender: Contender) -> None:
        driver_for(contender.url, contender.model).warm_up()
        _each(contender.pid, psutil.Process.suspend)
        stack.callback(_each, contender.pid, psutil.Process.resume)
        contenders.append(contender)

    for name, options in ((BATON, []), (UNSPLIT, UNSPLIT.split()), (BATON, ["--quantization", "int8"])):
        server = stack.enter_context(baton_serve(flags.model, *options, "--num-speculative-tokens", "0"))
        add(Contender(name, server.url, flags.model, server.pid, "int8" in options, 1 if name == UNSPLIT else 2))
    for is_int8, given in ((False, flags.peer), (True, flags.peer8)):
        for name, model, command in given:
            add(stack.enter_context(peer(name, model, command, is_int8)))
    return contenders


def main(flags: argparse.Namespace) -> None:
    trace = traffic_for(TrafficSettings(flags.trace, requests=100, length_scale=0.25)) if flags.trace else None
    taken: defaultdict[Row, defaultdict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    with ExitStack() as stack:
        contenders = start(flags, stack)
        for work in list(dict.fromkeys(row.work for row in ROWS)) * flags.rounds:
            for contender in contenders:
                rows = [row for row in ROWS if (row.work, row.is_int8) == (work, contender.is_int8)]
                run = measure(contender, work) if rows else None
                for row in rows:
                    if run and (figure := row.figure(run)):
                        taken[row][contender.name].append(figure)
                        print(f"{row.name}: {contender.name} {figure:.4g}", flush=True)
        figures = {row: {name: statistics.median(all_) for name, all_ in taken[row].items()} for row in ROWS}
        if trace:
            figures[Row("Goodput, requests/s", ONE_USER, lambda run: run.rate)] = {
                each.name: next((rate for rate in sorted(flags.rates, reverse=True) if passes(each, trace, rate)), 0.0)
                for each in contenders
                if not each.is_int8
            }
    report(figures, list(dict.fromkeys(each.name for each in contenders)), flags.plot)


def report(figures: dict[Row, dict[str, float]], names: list[str], plot: str | None) -> None:
    table = Table("Work", *names, "Baton over the better peer")
    for row, values in figures.items():
        peers = [value for name, value in values.items() if name not in (BATON, UNSPLIT)]
        best = (min if row.is_a_time else max)(peers, default=0)
        cells = (f"{values[name]:.3g}" if name in values else "" for name in names)
        table.add_row(row.name, *cells, f"{values[BATON] / best:.3g}" if best and BATON in values else "")
    Console(width=160).print(table)
    if plot:
        bars({row.name: values for row, values in figures.items() if values}, plot)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    for flag, bits in (("--peer", 16), ("--peer8", 8)):
        meaning = f"A server of the model at {bits} bits. The shell command must listen on 127.0.0.1:$PORT."
        parser.add_argument(
            flag, nargs=3, metavar=("NAME", "MODEL", "COMMAND"), action="append", default=[], help=meaning
        )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--trace", help="The Azure conversation trace, for goodput")
    parser.add_argument("--rates", type=float, nargs="+", default=[0.2, 0.6, 0.9, 1.2])
    parser.add_argument("--plot", help="An SVG file to write")
    main(parser.parse_args())
