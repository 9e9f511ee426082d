"""A limit on the time that one tenant's work may make other tenants wait."""

import time


class TimeBudget:
    """A token bucket whose tokens are seconds."""

    def __init__(self, capacity: float, refill_rate: float) -> None:
        """The bucket starts full, with `capacity` seconds, and gains `refill_rate` seconds in each second."""
        self._capacity = self._seconds = capacity
        self._refill_rate = refill_rate
        self._counted_at = time.monotonic()

    @property
    def seconds(self) -> float:
        return min(self._capacity, self._seconds + self._refill_rate * (time.monotonic() - self._counted_at))

    def spend(self, seconds: float) -> None:
        self._seconds = max(0.0, self.seconds - seconds)
        self._counted_at = time.monotonic()
