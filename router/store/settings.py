"""The settings of the response store, and the quotas of the media store."""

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
    store_max_mib: Annotated[
        int | None, "Most MiB of stored responses; by default half of the room on the disk, or of Redis's memory", 1
    ] = None
    media_store_max_mib: Annotated[
        int | None, "Most MiB of images and videos; by default half of the room on the disk, or 100 GiB elsewhere", 1
    ] = None
    store_tenant_share: Annotated[
        float | None,
        "Fraction of each store that one tenant may use; by default 0.25, or 1 if there is only one tenant",
        1e-6,
        1,
    ] = None
