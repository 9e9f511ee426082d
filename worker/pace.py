"""A running average of how long something takes for each token."""

TIMED_TOKENS = 16
"""A step of fewer tokens is mostly overhead, and says little about the time for one more."""
_KEPT = 0.95


class Pace:
    def __init__(self) -> None:
        self._seconds = self._tokens = 0.0

    def observe(self, tokens: int, seconds: float) -> None:
        self._tokens = _KEPT * self._tokens + tokens
        self._seconds = _KEPT * self._seconds + seconds

    @property
    def seconds_per_token(self) -> float | None:
        return self._seconds / self._tokens if self._tokens else None
