"""How many workers some demand needs in order to meet the targets, at the speeds that they have measured."""

from collections import deque
from collections.abc import Callable
from math import exp, expm1, inf, sqrt
from statistics import fmean
from typing import NamedTuple

from baton.planner.demand import Demand
from baton.protocol.settings import Targets
from baton.protocol.workers import Load, StepCost

LATE_SHARE = 0.02
"""Of the prompts that are short enough for the target, that may miss it by waiting."""
BUSIEST = 0.85
REMEMBERED_WINDOWS = 30
GAP_SHARE = 0.6
"""Of the target for the longest gap, that the usual step may take."""


class WorkersNeeded(NamedTuple):
    workers: int
    reason: str


def for_prompts(demand: Demand, targets: Targets, most: int) -> WorkersNeeded:
    """A pool is one queue with several servers, so Erlang's formula gives the share of prompts that wait too long."""
    load = demand.prompt_seconds
    if not load:
        return WorkersNeeded(0, "there are no prompts to read")
    # In mean prefills. Beyond 50 of them, no wait that a pool with headroom can have makes any difference.
    target = min(50.0, (targets.ttft_target or inf) * demand.jobs / load) if demand.jobs else 50.0

    def suffice(count: int) -> bool:
        if load > BUSIEST * count:
            return False
        blocked = 1.0
        for server in range(1, count + 1):
            blocked = load * blocked / (server + load * blocked)
        waits = count * blocked / (count - load * (1 - blocked))
        spare = count - load
        # The chance that a wait makes a prompt late, which would otherwise have been in time.
        tips = (exp(-spare * target) - exp(-target)) / (1 - spare) if abs(1 - spare) > 1e-6 else target * exp(-target)
        return waits * tips <= LATE_SHARE * -expm1(-target)

    return WorkersNeeded(_fewest(suffice, most), f"{demand.jobs:.2f} prompts/s would keep {load:.2f} workers busy")


class StepCosts:
    """Steps grow faster than in a straight line, so the line that fits a pool now flatters a smaller pool.

    Any that has lately fitted it for a while has to hold as well.
    """

    def __init__(self, window: float) -> None:
        self._window = window
        self._seen: deque[tuple[float, StepCost]] = deque()
        self._lasting: deque[tuple[float, StepCost]] = deque()

    def lines(self, now: float, decoders: list[Load]) -> list[StepCost]:
        """The present one, and the steepest."""
        if not (costs := [load.step_cost for load in decoders if load.step_cost]):
            return []
        present = StepCost(fmean(cost.fixed for cost in costs), fmean(cost.per_stream for cost in costs))
        self._seen.append((now, present))
        if self._seen[0][0] <= now - self._window / 2:
            self._lasting.append((now, min((cost for _, cost in self._seen), key=_slope)))
        for lines, seconds in ((self._seen, self._window / 2), (self._lasting, REMEMBERED_WINDOWS * self._window)):
            while lines and lines[0][0] <= now - seconds:
                lines.popleft()
        return [present, max((cost for _, cost in self._lasting), key=_slope, default=present)]


def _slope(cost: StepCost) -> float:
    return cost.per_stream


def for_streams(demand: Demand, targets: Targets, decoders: list[Load], cost: StepCost, most: int) -> WorkersNeeded:
    """More streams make a step longer, and longer steps keep more streams at once. This finds where that settles."""
    fixed, per_stream = cost
    # However many workers there are, no step is quicker than that of one stream.
    longest = max(GAP_SHARE * (targets.itl_target or inf), 1.5 * (fixed + per_stream))
    room = fmean(load.most_jobs for load in decoders)
    if held := sum(load.kv_blocks_held for load in decoders):
        blocks_each = held / max(1, sum(load.running + load.waiting for load in decoders))
        room = min(room, fmean(load.kv_blocks_total for load in decoders) / blocks_each)

    def suffice(count: int) -> bool:
        busy = (per_stream * demand.tokens + demand.local_seconds) / count
        if busy > BUSIEST:
            return False
        streams = demand.tokens * max(fixed / (1 - busy), fixed + per_stream) / count
        streams += 2 * sqrt(streams / count)  # they come by chance, but are spread over the pool
        reserved = demand.prompt_seconds / count
        return fixed + per_stream * streams <= longest and streams + reserved <= max(1.0, room)

    speed = f"steps of {1000 * fixed:.1f} ms and {1000 * per_stream:.2f} ms for each of at most {room:.0f} streams"
    return WorkersNeeded(_fewest(suffice, most), f"{demand.tokens:.0f} tokens/s are wanted, in {speed}")


def _fewest(suffice: Callable[[int], bool], most: int) -> int:
    """It looks beyond the bound, so that it can be seen which pool is the shorter."""
    return next(filter(suffice, range(1, 4 * most)), 4 * most)
