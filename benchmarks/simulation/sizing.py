"""Looks for the smallest pools that meet the targets, taking it that more workers never do worse."""

from bisect import bisect_left
from collections.abc import Callable
from functools import cache
from typing import NamedTuple


class Pools(NamedTuple):
    prefill: int
    decode: int

    def __str__(self) -> str:
        return f"--prefill {self.prefill} --decode {self.decode}"


def smallest(budget: int, passes: Callable[[Pools], bool]) -> tuple[Pools | None, Pools | None]:
    """With the split and without it; None where the budget is not enough."""
    passes = cache(passes)

    def fewest(pools: Callable[[int], Pools], most: int) -> int:
        """`most + 1` if none will do."""
        if most < 1 or not passes(pools(most)):
            return most + 1
        return 1 + bisect_left(range(1, most), True, key=lambda count: passes(pools(count)))

    whole = fewest(lambda count: Pools(0, count), budget)
    # What each pool needs while the other has plenty is a floor. Near both floors, they can still hold each other up.
    prefill = fewest(lambda count: Pools(count, budget - 1), budget - 1)
    decode = fewest(lambda count: Pools(budget - 1, count), budget - prefill)
    tries = (
        Pools(prefill + more, decode + spare - more)
        for spare in range(budget - prefill - decode + 1)
        for more in sorted({spare, spare // 2, 0}, reverse=True)
    )
    return next(filter(passes, tries), None), Pools(0, whole) if whole <= budget else None
