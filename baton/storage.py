"""Chooses the store that the settings ask for."""

from pathlib import Path

from metadata.settings import MetadataSettings
from protocol.startup import StartupError
from router.store.interface import Store
from router.store.settings import StoreSettings
from router.store.sqlite import SqliteStore


def open_store(settings: StoreSettings, metadata: MetadataSettings, video_ttl: float | None = None) -> Store | None:
    """With `video_ttl`, the part of it that holds video jobs. A router of an earlier release never looks there."""
    lifetime, is_for_videos = video_ttl or settings.store_ttl, video_ttl is not None
    scheme, _, rest = (settings.store or "sqlite").strip().partition(":")
    match scheme.lower():
        case "none":
            return None
        case "sqlite":
            path = Path(rest.removeprefix("//")).expanduser() if rest else metadata.folder() / "responses.sqlite"
            return SqliteStore(
                path.with_stem(f"{path.stem}-videos") if is_for_videos else path, lifetime, is_for_videos
            )
        case "redis" | "rediss" | "valkey" | "valkeys":
            from router.store.redis import RedisStore  # a laptop need not load the client

            url = f"{scheme.lower().replace('valkey', 'redis')}:{rest}"
            return RedisStore(url, lifetime, settings.store_password, is_for_videos)
    raise StartupError("--store must be sqlite, sqlite:PATH, none, or a URL like redis://host:6379")
