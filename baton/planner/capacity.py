"""How many workers a given load needs in order to meet the TTFT and ITL targets, at the workers' measured speeds."""

from collections import deque
from collections.abc import Callable
from math import exp, expm1, inf, sqrt
from statistics import fmean
from typing import NamedTuple

from baton.planner.demand import Demand
from baton.protocol.settings import Targets
from baton.protocol.workers import Load, StepCost

LATE_SHARE = 0.02
"""The share of prompts that may miss the TTFT target by queueing, among those short enough to meet it."""
MAX_UTILIZATION = 0.85
REMEMBERED_WINDOWS = 30
ITL_SHARE = 0.6
"""The share of the ITL target that a typical step may take. The target is for a stream's longest gap."""


class WorkersNeeded(NamedTuple):
    workers: int
    reason: str


def prefill_workers_needed(demand: Demand, targets: Targets, max_workers: int) -> WorkersNeeded:
    """Sizes the prefill pool. It is one queue with several servers, so Erlang C gives the share of late prompts."""
    load = demand.prompt_seconds
    if not load:
        return WorkersNeeded(0, "there are no prompts to read")
    # The TTFT target, in units of the mean prefill time. Past 50, no wait in a pool with headroom matters.
    target = min(50.0, (targets.ttft_target or inf) * demand.jobs / load) if demand.jobs else 50.0

    def suffices(count: int) -> bool:
        if load > MAX_UTILIZATION * count:
            return False
        blocked = 1.0
        for server in range(1, count + 1):
            blocked = load * blocked / (server + load * blocked)
        waits = count * blocked / (count - load * (1 - blocked))
        spare = count - load
        # The probability that queueing makes a prompt late that would otherwise have met the target.
        if abs(1 - spare) > 1e-6:
            made_late = (exp(-spare * target) - exp(-target)) / (1 - spare)
        else:
            made_late = target * exp(-target)
        return waits * made_late <= LATE_SHARE * -expm1(-target)

    reason = f"{demand.jobs:.2f} prompts/s would keep {load:.2f} workers busy"
    return WorkersNeeded(_fewest(suffices, max_workers), reason)


class StepCosts:
    """Remembers the linear fits of a decode step's time against its batch size.

    Step time grows faster than linearly, so today's fit underestimates the steps of a smaller pool, whose batches are
    larger. A pool must therefore also be large enough by the steepest fit that has recently held for a while.
    """

    def __init__(self, window: float) -> None:
        self._window = window
        self._seen: deque[tuple[float, StepCost]] = deque()
        self._lasting: deque[tuple[float, StepCost]] = deque()

    def fits(self, now: float, decoders: list[Load]) -> list[StepCost]:
        """Returns the current fit and the steepest remembered one, or nothing if no worker has measured its steps."""
        if not (costs := [load.step_cost for load in decoders if load.step_cost]):
            return []
        present = StepCost(fmean(cost.fixed for cost in costs), fmean(cost.per_stream for cost in costs))
        self._seen.append((now, present))
        if self._seen[0][0] <= now - self._window / 2:
            self._lasting.append((now, min((cost for _, cost in self._seen), key=_slope)))
        for fits, seconds in ((self._seen, self._window / 2), (self._lasting, REMEMBERED_WINDOWS * self._window)):
            while fits and fits[0][0] <= now - seconds:
                fits.popleft()
        return [present, max((cost for _, cost in self._lasting), key=_slope, default=present)]


def _slope(cost: StepCost) -> float:
    return cost.per_stream


def decode_workers_needed(
    demand: Demand, targets: Targets, decoders: list[Load], cost: StepCost, max_workers: int
) -> WorkersNeeded:
    """Sizes the decode pool at the equilibrium of batch size and step time, each of which raises the other."""
    fixed, per_stream = cost
    # However many workers there are, no step is quicker than that of one stream.
    longest = max(ITL_SHARE * (targets.itl_target or inf), 1.5 * (fixed + per_stream))
    room = fmean(load.most_jobs for load in decoders)
    if held := sum(load.kv_blocks_held for load in decoders):
        blocks_each = held / max(1, sum(load.running + load.waiting for load in decoders))
        room = min(room, fmean(load.kv_blocks_total for load in decoders) / blocks_each)

    def suffices(count: int) -> bool:
        busy = (per_stream * demand.tokens + demand.local_seconds) / count
        if busy > MAX_UTILIZATION:
            return False
        streams = demand.tokens * max(fixed / (1 - busy), fixed + per_stream) / count
        streams += 2 * sqrt(streams / count)  # headroom for random arrivals, which are spread over the pool
        reserved = demand.prompt_seconds / count
        return fixed + per_stream * streams <= longest and streams + reserved <= max(1.0, room)

    speed = f"steps of {1000 * fixed:.1f} ms and {1000 * per_stream:.2f} ms for each of at most {room:.0f} streams"
    return WorkersNeeded(_fewest(suffices, max_workers), f"{demand.tokens:.0f} tokens/s are wanted, in {speed}")


def _fewest(suffices: Callable[[int], bool], max_workers: int) -> int:
    """Returns the smallest count that suffices. It searches past the bound, to show which pool is further short."""
    return next(filter(suffices, range(1, 4 * max_workers)), 4 * max_workers)
