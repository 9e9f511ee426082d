"""A token bucket of seconds, for a tenant's work that others have to wait for."""

import time


class TimeBudget:
    def __init__(self, most: float, share: float) -> None:
        """It holds `most` seconds at first, and earns `share` of the time that passes."""
        self._most = self._seconds = most
        self._share = share
        self._counted_at = time.monotonic()

    @property
    def seconds(self) -> float:
        return min(self._most, self._seconds + self._share * (time.monotonic() - self._counted_at))

    def spend(self, seconds: float) -> None:
        self._seconds, self._counted_at = max(0.0, self.seconds - seconds), time.monotonic()
