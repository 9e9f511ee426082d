"""Plots that compare benchmark results, as SVG."""

import io
import warnings
from collections.abc import Callable, Iterator
from itertools import cycle
from typing import Any

import numpy as np
from matplotlib import rc_context, ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from baton.benchmarks.results import GOOD_SHARE, QUANTILES, Distribution, Results, Run
from baton.benchmarks.tables import duration, load_of

COLOURS = "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555"
STYLE: dict[Any, Any] = {"svg.fonttype": "none", "svg.hashsalt": "", "text.parse_math": False, "font.size": 9}
_DASHES = "-", "--", "-.", ":"

_DISTRIBUTIONS: dict[str, Callable[[Run], Distribution | None]] = {
    "Time to first token": lambda run: run.ttft,
    "Gap between tokens": lambda run: run.itl,
    "Readers' gap between tokens": lambda run: run.background_itl,
}
_TRENDS: dict[str, Callable[[Run], float | None]] = {
    "Output tokens/s": lambda run: run.output_tokens_per_second,
    "First token, p90 (s)": lambda run: run.ttft.p90 if run.ttft else None,
    "Gap, p99 (s)": lambda run: run.itl.p99 if run.itl else None,
    "Share that met the targets": lambda run: run.met_targets,
}


def plots(results: list[Results]) -> Iterator[tuple[str, str]]:
    """Yields the title and the SVG of each plot."""
    with rc_context(STYLE):
        for title, distribution_of in _DISTRIBUTIONS.items():
            if any(distribution_of(run) for each in results for run in each.runs):
                yield title, _svg(_distributions(results, title, distribution_of))
        for load, name in (("rate", "Arrivals per second"), ("users", "Users")):
            for title, value_of in _TRENDS.items():
                if axes := _trend(results, title, value_of, load):
                    axes.set_xlabel(name)
                    yield f"{title} by {name.lower()}", _svg(axes)


def _axes(title: str) -> Axes:
    axes = Figure(figsize=(5.4, 3.6), layout="constrained").add_subplot(title=title)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    return axes


def _distributions(results: list[Results], title: str, distribution_of: Callable[[Run], Distribution | None]) -> Axes:
    axes = _axes(title)
    for each, colour in zip(results, cycle(COLOURS)):
        for run, dashes in zip(each.runs, cycle(_DASHES)):
            if distribution := distribution_of(run):
                seconds = np.maximum(distribution.quantiles, 1e-4)  # a latency of zero has no place on a log scale
                axes.plot(seconds, QUANTILES, dashes, color=colour, label=f"{each.name}, {load_of(run)}")
    axes.set(xscale="log", ylabel="Share at or under")
    low, high = axes.get_xlim()
    axes.xaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5) if high < 300 * low else (1,)))
    axes.xaxis.set_major_formatter(lambda seconds, _: duration(seconds))
    axes.xaxis.set_minor_formatter(ticker.NullFormatter())
    axes.yaxis.set_major_formatter(ticker.PercentFormatter(1))
    return axes


def _trend(results: list[Results], title: str, value_of: Callable[[Run], float | None], load: str) -> Axes | None:
    lines = [
        sorted((getattr(run, load), y) for run in each.runs if getattr(run, load) and (y := value_of(run)) is not None)
        for each in results
    ]
    if len({x for line in lines for x, _ in line}) < 2:
        return None
    axes = _axes(title)
    for each, line, colour in zip(results, lines, cycle(COLOURS)):
        if line:
            axes.plot(*zip(*line, strict=True), "o-", color=colour, label=each.name)
    if "targets" in title:
        axes.axhline(GOOD_SHARE, color="grey", linestyle=":")
    axes.set_ylim(bottom=0)
    return axes


def _svg(axes: Axes) -> str:
    lines = [line for line in axes.lines if not str(line.get_label()).startswith("_child")]
    # XML forbids control characters, and matplotlib hides a label that starts with an underscore.
    labels = [" " + "".join(filter(str.isprintable, str(line.get_label()))) for line in lines]
    axes.legend(lines, labels, fontsize=7, frameon=False)
    file = io.StringIO()
    with warnings.catch_warnings(action="ignore"):  # the browser draws the text, so a missing glyph is harmless
        axes.figure.savefig(file, format="svg", metadata={"Date": None, "Creator": None})  # type: ignore[union-attr]
    return file.getvalue()


def _bar_label(value: float) -> str:
    if not value:
        return "none"
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def bars(panels: dict[str, dict[str, float]], path: str) -> None:
    """Draws a small bar chart for each title, and gives each name the same colour in all of them."""
    names = dict(zip(dict.fromkeys(name for values in panels.values() for name in values), cycle(COLOURS)))
    with rc_context(STYLE):
        num_rows = (len(panels) + 1) // 2
        figure = Figure(figsize=(9, 1.25 * num_rows), layout="constrained")
        for number, (title, values) in enumerate(panels.items(), 1):
            axes = figure.add_subplot(num_rows, 2, number, xticks=[])
            axes.set_title(title, loc="left", fontsize=10)
            drawn = axes.barh(list(values), list(values.values()), color=[names[name] for name in values])
            axes.bar_label(drawn, list(map(_bar_label, values.values())), padding=3)
            axes.set(xlim=(0, 1.15 * max(values.values()) or 1), ylim=(len(names) - 0.5, -0.5))
            axes.spines[["top", "right", "bottom"]].set_visible(False)
        figure.savefig(path, format="svg", metadata={"Date": None, "Creator": None})
