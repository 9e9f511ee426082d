"""The file of API keys: one a line, optionally followed by `name=...` and `limit=...`."""

import re
from dataclasses import dataclass
from hashlib import sha256

from protocol.files import as_text

KEY = re.compile(r"[A-Za-z0-9._~+/:@!$%^&*?|-]+=*")


@dataclass(frozen=True)
class Caller:
    """The holder of one key. Only a digest of the key is kept, so none can end up in a log."""

    digest: bytes
    name: str
    limit: int | None = None

    @property
    def owner(self) -> str:
        """Marks what it stores."""
        return self.digest.hex()

    @classmethod
    def of(cls, key: str, name: str | None = None, limit: int | None = None) -> "Caller":
        digest = digest_of(key)
        return cls(digest, name or f"key-{digest.hex()[:6]}", limit)


def digest_of(key: str) -> bytes:
    return sha256(key.encode(errors="replace")).digest()


def parse_keys(data: bytes) -> list[Caller]:
    """Raises ValueError, naming the line but never quoting it."""
    lines = as_text(data, errors="replace").splitlines()
    callers: dict[bytes, Caller] = {}
    for number, line in enumerate(lines, 1):
        if not (words := re.sub(r"(^|\s)#.*", "", line).split()):
            continue
        key = words[0].strip("\"'")
        options = {name.lower(): value for name, _, value in (word.partition("=") for word in words[1:])}
        if not KEY.fullmatch(key) or len(options) < len(words) - 1 or options.keys() - {"name", "limit"}:
            raise ValueError(f"line {number} is not like `KEY name=alice limit=4`")
        if not re.fullmatch(r"[1-9][0-9]{0,8}", options.get("limit", "1")):
            raise ValueError(f"the limit on line {number} is not a whole number from 1 up")
        caller = Caller.of(key, options.get("name"), int(options["limit"]) if "limit" in options else None)
        if callers.setdefault(caller.digest, caller) != caller:
            raise ValueError(f"line {number} repeats an earlier key with another name or limit")
    return list(callers.values())
