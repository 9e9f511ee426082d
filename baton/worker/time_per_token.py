"""A running average of how long something takes for each token."""

TIMED_TOKENS = 16
"""A step of fewer tokens is mostly overhead, and says little about the time for one more."""
_KEPT = 0.95
_COLD, _ENOUGH = 2, 8
"""The first times include connecting and touching memory. A worker judged by them would get no jobs to do better on."""


class TimePerToken:
    def __init__(self) -> None:
        self._seconds = self._tokens = 0.0
        self._count = 0

    def observe(self, tokens: int, seconds: float) -> None:
        self._count += 1
        if self._count > _COLD:
            self._tokens = _KEPT * self._tokens + tokens
            self._seconds = _KEPT * self._seconds + seconds

    @property
    def seconds_per_token(self) -> float | None:
        return self._seconds / self._tokens if self._count >= _ENOUGH else None
