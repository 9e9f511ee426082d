"""Opens a router's stores, as the settings ask: for responses, video jobs, batches and media files."""

from functools import partial
from pathlib import Path

from baton.metadata.registry import StorageLocations
from baton.metadata.settings import MetadataSettings
from baton.router.settings import AccessSettings, RouterMediaSettings
from baton.router.store.interface import Store, Stores
from baton.router.store.media_files import MediaFiles
from baton.router.store.quota import Quota
from baton.router.store.settings import StoreSettings
from baton.router.store.sharing import SharedStoreCheck, place_of
from baton.router.store.sqlite import SqliteStore
from baton.router.store.sqlite_file import SqliteFile
from baton.runtime.startup import StartupError

TENANT_SHARE = 0.25
"""The default share of a store that each tenant may fill, where there can be several tenants."""
VIDEO_JOBS_PART = 0.25
"""Video jobs have a limit of their own, which is this fraction of the store's. Their files are in the media store."""
BATCHES_PART = 0.5
"""The same for batches and their files."""


class Storage:
    """Builds the stores with their quotas, and the check that all routers share them."""

    def __init__(
        self, settings: StoreSettings, media: RouterMediaSettings, metadata: MetadataSettings, access: AccessSettings
    ) -> None:
        self._settings, self._media, self._metadata = settings, media, metadata
        has_one_tenant = not access.api_key_file and len(set(access.api_key)) <= 1
        self._share = settings.store_tenant_share or (1.0 if has_one_tenant else TENANT_SHARE)
        scheme, _, self._address = (settings.store or "sqlite").strip().partition(":")
        self._scheme = scheme.lower()
        flags = {"--store": settings.store, "--media-store": media.media_store}
        self.sharing = SharedStoreCheck(self._locations, {flag for flag, value in flags.items() if not value})

    def _locations(self) -> StorageLocations:
        """Where this router stores data. It omits a location that the operator chose, as a URL may hold a password."""
        here = place_of(self._metadata.root)
        locations = {"--media-store": "chosen" if self._media.media_store else here}
        if self._scheme != "none":
            locations["--store"] = "chosen" if self._address else here
        return locations

    def stores(self) -> Stores | None:
        if self._scheme == "none":
            return None
        return Stores(
            responses=self._open(None, self._settings.store_ttl, 1.0),
            videos=self._open("videos", self._media.media_ttl, VIDEO_JOBS_PART),
            batches=self._open("batches", self._settings.store_ttl, BATCHES_PART),
        )

    def _open(self, listed: str | None, lifetime: float, part: float) -> Store:
        """A store whose records can be listed has a name, which sets its file or its keys apart."""
        quota = Quota(self._settings.store_max_mib, self._share, part)
        match self._scheme:
            case "sqlite":
                chosen = Path(self._address.removeprefix("//")).expanduser() if self._address else None
                path = chosen or self._metadata.root / "responses.sqlite"
                if listed:
                    path = path.with_stem(f"{path.stem}-{listed}")
                file = SqliteFile(path, bool(listed), (lambda: None) if chosen else self._metadata.folder)
                return SqliteStore(file, lifetime, quota, partial(self.sharing.require, "--store"))
            case "redis" | "rediss" | "valkey" | "valkeys":
                from baton.router.store.redis import RedisStore  # a laptop need not load the client

                url = f"{self._scheme.replace('valkey', 'redis')}:{self._address}"
                return RedisStore(url, lifetime, quota, self._settings.store_password, listed)
        raise StartupError("--store must be sqlite, sqlite:PATH, none, or a URL like redis://host:6379")

    def files(self) -> MediaFiles:
        media, quota = self._media, Quota(self._settings.media_store_max_mib, self._share)
        require_shared = partial(self.sharing.require, "--media-store")
        if (
            not media.media_store
        ):  # the default folder is opened only when needed, since a router may have nowhere to write
            folder = str(self._metadata.root / "media")
            return MediaFiles(folder, media.media_ttl, quota, require_shared, self._metadata.folder)
        files = MediaFiles(media.media_store, media.media_ttl, quota, require_shared)
        files.open()
        return files
