"""Chooses the store that the settings ask for."""

from pathlib import Path

from metadata.settings import MetadataSettings
from protocol.startup import StartupError
from router.settings import StoreSettings
from router.store.interface import Store
from router.store.sqlite import SqliteStore


def open_store(settings: StoreSettings, metadata: MetadataSettings) -> Store | None:
    scheme, _, rest = (settings.store or "sqlite").strip().partition(":")
    match scheme.lower():
        case "none":
            return None
        case "sqlite":
            path = Path(rest.removeprefix("//")).expanduser() if rest else metadata.folder() / "responses.sqlite"
            return SqliteStore(path, settings.store_ttl)
        case "redis" | "rediss" | "valkey" | "valkeys":
            from router.store.redis import RedisStore  # a laptop need not load the client

            url = f"{scheme.lower().replace('valkey', 'redis')}:{rest}"
            return RedisStore(url, settings.store_ttl, settings.store_password)
    raise StartupError("--store must be sqlite, sqlite:PATH, none, or a URL like redis://host:6379")
