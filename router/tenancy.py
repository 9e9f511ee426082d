"""Maps API keys to tenants. Prefix caches, stored data, limits and queues are all separated by tenant.

A key's tenant is its `name=`, which several keys may share, or else the key itself.
"""

from dataclasses import dataclass
from hashlib import sha256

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

    @classmethod
    def of(cls, key: str, name: str | None = None, limit: int | None = None, priority: int = 0) -> "Caller":
        digest = digest_of(key)
        tenant = f"name-{digest_of(name).hex()}" if name else digest.hex()
        return cls(digest, name or f"key-{digest.hex()[:6]}", tenant, limit, priority)

    def owns(self, owner: str) -> bool:
        """Whether stored data with this owner is the caller's.

        Data that release 0.1.0 stored has the digest of the key as its owner, even if that key has a name.
        """
        return owner in (self.tenant, self.digest.hex())


ANYONE = Caller(b"", "anonymous", ANONYMOUS)
"""The caller of every request when the router has no API keys."""


def digest_of(text: str) -> bytes:
    return sha256(text.encode(errors="replace")).digest()
