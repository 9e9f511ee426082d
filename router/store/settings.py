"""The settings of the store."""

from dataclasses import dataclass, field
from typing import Annotated


@dataclass(frozen=True)
class StoreSettings:
    store: Annotated[
        str | None,
        "Where responses are kept: sqlite (the default, in the state directory), sqlite:PATH, a redis:// URL, or none",
    ] = field(default=None, repr=False)
    store_ttl: Annotated[float, "Seconds for which a response is kept; the default is 30 days", 0.1, 1e10] = 2592000.0
    store_password: Annotated[str | None, "Redis's password, if it is not in the URL"] = field(default=None, repr=False)
