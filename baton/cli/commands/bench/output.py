"""How the benchmarks show their progress and their results."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from baton.benchmarks.results import Results, encode
from baton.benchmarks.settings import OutputSettings
from baton.benchmarks.tables import load_of, notes, table
from baton.cli.client import printable
from baton.runtime.startup import StartupError


@contextmanager
def progress(what: str, total: int) -> Iterator[Callable[[], None]]:
    """Shows a progress bar for the length of the block. The function that it yields advances the bar by one."""
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    console = Console(stderr=True)
    with Progress(
        *columns, console=console, transient=True, refresh_per_second=2, disable=not console.is_terminal
    ) as bar:
        yield partial(bar.advance, bar.add_task(what, total=total))


def print_table(title: str, headings: list[str], rows: list[list[str]], notes: list[str]) -> None:
    grid = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for number, heading in enumerate(headings):
        grid.add_column(
            Text(printable(heading)),
            max_width=None if number == 0 else 24,
            justify="right" if number else "left",
            overflow="fold",
        )
    for row in rows:
        grid.add_row(*(Text(printable(cell)) for cell in row))
    print(printable(title), flush=True)
    console = Console()
    (console if console.is_terminal else Console(width=1000)).print(grid)
    for note in notes:
        print(printable(note))


def check_writable(flag: str, name: str) -> None:
    """Refuses an output file that cannot be written, so that the user learns of it before a long run."""
    path = Path(name).expanduser()
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise StartupError(f"cannot write {flag} {name}; give a file in a folder that exists")


def write(name: str, content: bytes) -> None:
    try:
        Path(name).expanduser().write_bytes(content)
    except OSError as error:
        raise StartupError(f"cannot write {name} ({error.strerror}); choose another file") from None


@contextmanager
def reporting(settings: OutputSettings) -> Iterator[list[Results]]:
    """Yields a list for results, and prints and saves them when the block ends, even if it is interrupted."""
    for flag, name in (("--json", settings.json), ("--html", settings.html)):
        if name:
            check_writable(flag, name)
    if settings.html and not find_spec("matplotlib"):
        raise StartupError("--html needs matplotlib; install Baton with its `bench` extra")
    results: list[Results] = []
    try:
        yield results
    finally:
        if with_runs := [each for each in results if each.runs]:
            _report(with_runs, settings)


def _report(results: list[Results], settings: OutputSettings) -> None:
    runs = [(each, run) for each in results for run in each.runs]
    if len(results) == 1:
        title, headings = results[0].name, [load_of(run) for _, run in runs]
        lines = notes(results[0])
    else:
        title, headings = "Results", [f"{each.name}\n{load_of(run)}" for each, run in runs]
        lines = [f"{each.name}: {note}" for each in results for note in notes(each)]
    title += ": " + "; ".join(dict.fromkeys(each.traffic for each in results))
    try:
        if settings.json:
            write(settings.json, encode(results))
        if settings.html:
            from baton.benchmarks.report import page  # matplotlib is optional

            write(settings.html, page(results).encode(errors="replace"))
    finally:
        print_table(title, ["", *headings], table([run for _, run in runs]), lines)
