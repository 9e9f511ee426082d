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


def _fewest(passes: Callable[[int], bool], most: int) -> int:
    """`most + 1` if none will do."""
    if most < 1 or not passes(most):
        return most + 1
    return 1 + bisect_left(range(1, most), True, key=passes)


def smallest_whole(budget: int, passes: Callable[[Pools], bool]) -> Pools | None:
    count = _fewest(lambda count: passes(Pools(0, count)), budget)
    return Pools(0, count) if count <= budget else None


def smallest_split(budget: int, passes: Callable[[Pools], bool]) -> Pools | None:
    passes = cache(passes)
    # What each pool needs while the other has plenty is a floor. Near both floors, they can still hold each other up.
    prefill = _fewest(lambda count: passes(Pools(count, budget - 1)), budget - 1)
    decode = _fewest(lambda count: passes(Pools(budget - 1, count)), budget - prefill)
    tries = (
        Pools(prefill + more, decode + spare - more)
        for spare in range(budget - prefill - decode + 1)
        for more in sorted({spare, spare // 2, 0}, reverse=True)
    )
    return next(filter(passes, tries), None)
