"""The virtual clock of the discrete-event simulation."""

from collections.abc import Callable
from heapq import heappop, heappush
from itertools import count


class Clock:
    """A queue of timed events. Time jumps from one event to the next."""

    def __init__(self) -> None:
        self.now = 0.0
        self._events: list[tuple[float, int, Callable[[], object]]] = []
        self._order = count()

    def at(self, moment: float, event: Callable[[], object]) -> None:
        heappush(self._events, (moment, next(self._order), event))

    def run(self) -> None:
        while self._events:
            self.now, _, event = heappop(self._events)
            event()

    def stop(self) -> None:
        self._events.clear()
