"""The metric labels that clients may set, with the header `x-custom-labels`."""

import msgspec

from baton.router.errors import ApiError

HEADER = "x-custom-labels"
MAX_VALUES, MAX_VALUE_LENGTH = 100, 64
"""The limits on a label's values. Each new value makes new time series, which are never dropped."""


class CustomLabels:
    def __init__(self, names: tuple[str, ...]) -> None:
        self._seen: dict[str, set[str]] = {name: {""} for name in names}
        self.unset = ("",) * len(names)

    def values(self, header: str | None) -> tuple[str, ...]:
        """Returns the value of each allowed label. Other names are ignored, and a value past the limits is "other"."""
        if not (self._seen and header):
            return self.unset
        try:
            given = msgspec.json.decode(header.encode("latin-1"), type=dict[str, str | int])
        except ValueError:
            raise ApiError(
                400, f'{HEADER} must be a JSON object of strings, like {{"team": "a"}}.', param=HEADER
            ) from None
        return tuple(self._admit(seen, str(given.get(name, ""))) for name, seen in self._seen.items())

    def _admit(self, seen: set[str], value: str) -> str:
        if len(seen) <= MAX_VALUES and len(value) <= MAX_VALUE_LENGTH:
            seen.add(value)
        return value if value in seen else "other"
