"""What a run measured, in the form that is saved as JSON."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
import numpy as np
from msgspec import Struct

from baton.protocol.settings import Targets
from baton.runtime.files import read_text
from baton.runtime.startup import StartupError, first_line

GOOD_SHARE = 0.9
"""The share of requests that must meet the targets."""
QUANTILES = (*(n / 100 for n in range(100)), 0.995, 0.999, 1.0)


@dataclass(slots=True)
class Observation:
    """One request, as its client saw it."""

    planned: float
    """When it was due to be sent. Latency counts from here, so a client that falls behind hides nothing."""
    times: list[float] = field(default_factory=list)
    """When each piece of the answer came."""
    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    error: str | None = None
    asked_tokens: int = 0

    @property
    def gaps(self) -> np.ndarray:
        return np.diff(self.times)

    def meets(self, targets: Targets) -> bool:
        return (
            self.error is None
            and self.times[0] - self.planned <= (targets.ttft_target or np.inf)
            and bool(self.gaps.max(initial=0) <= (targets.itl_target or np.inf))
        )


class Spread(Struct, frozen=True):
    """Of some times, in seconds."""

    mean: float
    p50: float
    p90: float
    p99: float
    max: float
    quantiles: list[float]
    """At each of `QUANTILES`."""


class Run(Struct, frozen=True, kw_only=True):
    rate: float | None = None
    """Arrivals per second, in an open loop."""
    users: int | None = None
    """In a closed loop."""
    seconds: float
    requests: int
    errors: dict[str, int]
    input_tokens: int
    cached_tokens: int
    output_tokens: int
    asked_tokens: int
    """The `max_tokens` of the requests that did not fail."""
    output_tokens_per_second: float
    """Of all requests together, over the whole run."""
    stream_tokens_per_second: float | None
    """The median request's, after its first token."""
    prefill_tokens_per_second: float | None
    """The median request's prompt over its time to first token."""
    first_token: Spread | None
    gap: Spread | None
    latency: Spread | None
    reader_gap: Spread | None = None
    met_targets: float | None = None
    """The share of requests that did. One that failed did not."""
    busy: dict[str, float] = {}
    """In a simulation, the share of the time that each pool was computing."""
    preemptions: int | None = None
    """In a simulation."""

    @property
    def passes(self) -> bool:
        return (self.met_targets or 0) >= GOOD_SHARE


class Results(Struct, kw_only=True):
    """The runs of one command against one server or simulation."""

    label: str
    simulated: bool
    model: str
    traffic: str
    targets: Targets
    runs: list[Run] = []
    goodput: float | None = None
    """The highest rate tried at which 90% of requests met the targets."""

    def add(self, run: Run) -> None:
        self.runs.append(run)
        self.goodput = max((run.rate for run in self.runs if run.rate and run.passes), default=None)

    @property
    def name(self) -> str:
        return f"{self.label} (simulated)" if self.simulated else self.label


def spread(values: Sequence[float] | np.ndarray) -> Spread | None:
    if not len(values):
        return None
    quantiles = np.quantile(values, QUANTILES).round(6).tolist()
    return Spread(
        round(float(np.mean(values)), 6), quantiles[50], quantiles[90], quantiles[99], quantiles[-1], quantiles
    )


def summarise(observations: list[Observation], seconds: float, targets: Targets) -> Run:
    done = [each for each in observations if each.error is None]
    waits = [each.times[0] - each.planned for each in done]
    streams = [(each.output_tokens - 1, each.times[-1] - each.times[0]) for each in done]
    output_tokens = sum(each.output_tokens for each in done)
    return Run(
        seconds=seconds,
        requests=len(observations),
        errors=dict(Counter(each.error for each in observations if each.error).most_common()),
        input_tokens=sum(each.input_tokens for each in done),
        cached_tokens=sum(each.cached_tokens for each in done),
        output_tokens=output_tokens,
        asked_tokens=sum(each.asked_tokens for each in done),
        output_tokens_per_second=output_tokens / seconds if seconds else 0.0,
        stream_tokens_per_second=_median_speed(streams),
        prefill_tokens_per_second=_median_speed([(e.input_tokens, wait) for e, wait in zip(done, waits, strict=True)]),
        first_token=spread(waits),
        gap=spread(np.concatenate([[], *(each.gaps for each in done)])),
        latency=spread([each.times[-1] - each.planned for each in done]),
        met_targets=sum(each.meets(targets) for each in observations) / len(observations) if targets.are_set else None,
    )


def _median_speed(amounts: list[tuple[int, float]]) -> float | None:
    speeds = [tokens / seconds for tokens, seconds in amounts if tokens and seconds]
    return float(np.median(speeds)) if speeds else None


def sweep(rates: Sequence[float], most_runs: int, run_at: Callable[[float], Run]) -> Iterator[Run]:
    """Climbs a list until a rate fails. From a single rate, it doubles or halves, and then narrows the gap."""
    if len(rates) > 1:
        for rate in sorted(rates)[:most_runs]:
            yield (run := run_at(rate))
            if not run.passes:
                return
        return
    rate, good, bad = rates[0], 0.0, 0.0
    for _ in range(most_runs):
        yield (run := run_at(rate))
        good, bad = (rate, bad) if run.passes else (good, rate)
        rate = (good * bad) ** 0.5 or 2 * good or bad / 2


def encode(results: list[Results]) -> bytes:
    return msgspec.json.encode(results) + b"\n"


def read_results(path: str) -> list[Results]:
    try:
        return msgspec.json.decode(read_text(Path(path)), type=list[Results])
    except (OSError, ValueError) as error:
        raise StartupError(f"cannot read {path} ({first_line(error)}); give a file from `baton bench --json`") from None
