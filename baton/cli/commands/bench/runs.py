"""Which open-loop runs the flags ask for, of a server or of a simulation."""

from collections.abc import Callable, Iterator

from baton.benchmarks.results import Results, Run, sweep
from baton.benchmarks.settings import SweepSettings, TrafficSettings
from baton.benchmarks.traffic import Conversation, at_rate, rate_of
from baton.protocol.settings import Targets
from baton.runtime.startup import StartupError


def open_loops(
    traffic: list[Conversation], settings: TrafficSettings, search: SweepSettings, targets: Targets
) -> Callable[[Callable[[list[Conversation]], Run]], Iterator[Run]]:
    """Checks the flags now. The function makes the runs, given a way to make one."""
    if search.sweep and not targets.are_set:
        raise StartupError("--sweep needs something to pass; give --ttft-target or --itl-target")
    if not (settings.rate or settings.trace or search.sweep):
        raise StartupError("nothing says when requests arrive; give --rate or --trace")
    rates = settings.rate or (rate_of(traffic) or 1.0,)
    if settings.rate or search.sweep:
        at_rate(traffic, rates[0])

    def runs(run: Callable[[list[Conversation]], Run]) -> Iterator[Run]:
        if search.sweep:
            return sweep(rates, search.sweep, lambda rate: run(at_rate(traffic, rate)))
        return (run(at_rate(traffic, rate) if settings.rate else traffic) for rate in rates)

    return runs


def count_requests(traffic: list[Conversation]) -> int:
    return sum(len(conversation.turns) for conversation in traffic)


def check_any_answered(results: list[Results]) -> None:
    if all(run.first_token is None for each in results for run in each.runs):
        raise StartupError("every request failed")
