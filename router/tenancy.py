"""A tenant is the `name=` of an API key, or else the key. Caches, stored data, limits and queues all go by it."""

from dataclasses import dataclass
from hashlib import sha256

from baton.runtime.isolation.tenants import ANONYMOUS


@dataclass(frozen=True)
class Caller:
    """The holder of one key. Only a digest of the key is kept, so none can end up in a log."""

    digest: bytes
    name: str
    tenant: str
    """Marks what it stores, so its form must stay the same in every release."""
    limit: int | None = None
    priority: int = 0
    """The operator's, among tenants."""

    @classmethod
    def of(cls, key: str, name: str | None = None, limit: int | None = None, priority: int = 0) -> "Caller":
        digest = digest_of(key)
        tenant = f"name-{digest_of(name).hex()}" if name else digest.hex()
        return cls(digest, name or f"key-{digest.hex()[:6]}", tenant, limit, priority)

    def owns(self, owner: str) -> bool:
        """Release 0.1.0 marked stored data with the digest of the key, even if that had a name."""
        return owner in (self.tenant, self.digest.hex())


ANYONE = Caller(b"", "anonymous", ANONYMOUS)


def digest_of(text: str) -> bytes:
    return sha256(text.encode(errors="replace")).digest()
