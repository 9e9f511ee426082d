"""Maps API keys to tenants. Prefix caches, stored data, limits and queues are all separated by tenant.

A key's tenant is its `name=`, which several keys may share, or else the key itself.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from hashlib import sha256
from typing import Any

from baton.router.errors import ApiError
from baton.runtime.isolation.tenants import ANONYMOUS


@dataclass(frozen=True)
class Caller:
    """The identity behind one API key. Only a digest of the key is kept, so that the key cannot end up in a log."""

    digest: bytes
    name: str
    """The name shown in logs and metrics."""
    tenant: str
    """The tenant's id. It is stored as the owner of responses and video jobs, so its form must never change."""
    limit: int | None = None
    """The most requests that the tenant may have at once, if the key sets that."""
    priority: int = 0
    """The priority among tenants that the operator has given this key."""
    weight: float = 1.0
    """The tenant's share of busy workers is in proportion to this."""
    tokens_per_minute: int | None = None
    models: tuple[str, ...] | None = None
    """The only models and adapters that the key may use, if it is limited to some."""
    is_batch: bool = False
    """Whether the request is a line of a batch. It then yields to all others, and counts against no limit."""
    is_counted: bool = False
    """Whether another key of the tenant has a rate limit, against which this key's requests count too."""

    @classmethod
    def of(cls, key: str, name: str | None = None, **options: Any) -> "Caller":
        digest = digest_of(key)
        tenant = f"name-{digest_of(name).hex()}" if name else digest.hex()
        return cls(digest, name or f"key-{digest.hex()[:6]}", tenant, **options)

    @property
    def only_model(self) -> str | None:
        return self.models[0] if self.models and len(self.models) == 1 else None

    def may_use(self, *names: str) -> bool:
        """Whether the key may use the model that has these names."""
        return self.models is None or any(name in self.models for name in names)

    def require_model(self, *names: str) -> None:
        """The error is the same whether or not there is such a model, so that it tells nothing of other teams'."""
        if not self.may_use(*names):
            message = (
                f"The API key {self.name!r} may use only {', '.join(self.models or ())}; set model to one of them."
            )
            raise ApiError(403, message, param="model", code="model_not_allowed")

    def owns(self, owner: str) -> bool:
        """Whether stored data with this owner is the caller's.

        Data that release 0.1.0 stored has the digest of the key as its owner, even if that key has a name.
        """
        return owner in (self.tenant, self.digest.hex())


ANYONE = Caller(b"", "anonymous", ANONYMOUS)
"""The caller of every request when the router has no API keys."""


@contextmanager
def hidden_from(caller: Caller, name: str | None) -> Iterator[None]:
    """Wraps the search for a model. Its errors list all models, which a key that is limited to some must not learn."""
    try:
        yield
    except ApiError as error:
        if caller.models is None or error.param != "model":
            raise
        caller.require_model(name or "")
        raise ApiError(
            error.status, f"No worker serves {name!r} on this route.", param="model", code=error.code
        ) from None


def digest_of(text: str) -> bytes:
    return sha256(text.encode(errors="replace")).digest()
