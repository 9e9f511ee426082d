"""The media store: generated images and videos, under an fsspec URL that all routers share.

A file is named `EXPIRY-TAGRANDOM.EXTENSION`. The name holds the Unix time at which it expires and a short tag of the
tenant that it is charged to, and is too random to guess. So the store needs no index.
"""

import asyncio
import math
import os
import re
import secrets
import shutil
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import Any, TypeVar

from baton.metadata import disk
from baton.router.errors import ApiError
from baton.router.store.quota import Quota, limit_on_disk, no_room
from baton.runtime.isolation.tenants import TENANT
from baton.runtime.startup import StartupError, first_line

T = TypeVar("T")

REMOTE_LIMIT = 100 << 30
"""The default size limit, in bytes, of a media store that is not on a local disk."""
COUNT_SECONDS = 5.0
"""Usage is measured again after this long, since other routers add and delete files too."""
_NAME = re.compile(r"(\d{1,12})-([0-9a-f]{6})[0-9a-f]{26}\.(png|jpeg|webp|mp4)")


class MediaFiles:
    """Stores, serves and expires generated files, within a quota. `lifetime` is their default one, in seconds."""

    def __init__(
        self,
        url: str,
        lifetime: float,
        quota: Quota,
        require_shared: Callable[[], None],
        prepare: Callable[[], object] = lambda: None,
    ) -> None:
        """`require_shared` raises if other routers do not share these files. `prepare` makes the parent folder."""
        self._quota = quota
        self._require_shared = require_shared
        self._prepare = prepare
        self._used: Counter[str | None] = Counter()
        self._limit = math.inf
        self._counted = -math.inf
        self._counting = asyncio.Lock()
        self.lifetime = lifetime
        self._url = url
        self._opened: tuple[Any, str] | None = None

    def open(self) -> tuple[Any, str]:
        """Returns the file system and the root folder. fsspec is loaded late, to save memory in text-only routers."""
        if self._opened is None:
            import fsspec

            try:
                filesystem, root = fsspec.core.url_to_fs(self._url)
                self._make_folder(filesystem, root)
            except Exception as error:  # each file system raises its own kinds, and the URL may hold a password
                cause = first_line(error) if isinstance(error, ImportError) else type(error).__name__
                raise StartupError(f"cannot use --media-store ({cause}); correct it") from None
            self._opened = filesystem, root.rstrip("/")
        return self._opened

    def _make_folder(self, filesystem: Any, root: str) -> None:
        self._prepare()
        try:
            filesystem.makedirs(root, exist_ok=True)
        except OSError as error:
            if not disk.is_full(error):  # a full disk must not keep a router from starting
                raise

    async def _run(self, work: Callable[[Any, str], T]) -> T:
        try:
            return await asyncio.to_thread(lambda: work(*self.open()))
        except FileNotFoundError:
            raise _not_found() from None
        except Exception as error:  # each file system raises its own kinds
            if disk.is_full(error):
                raise no_room("--media-store") from None
            message = f"The media store is not available ({type(error).__name__}); try again."
            raise ApiError(503, message, code="store_unavailable") from None

    def _measure_usage(self, filesystem: Any, root: str) -> tuple[Counter[str | None], float]:
        """Returns the bytes stored under each tenant's tag, and the limit for the whole store."""
        self._make_folder(filesystem, root)
        filesystem.invalidate_cache(root)
        used: Counter[str | None] = Counter()
        with suppress(FileNotFoundError):  # an object store has no empty folders
            for file in filesystem.ls(root, detail=True):
                if match := _NAME.fullmatch(file["name"].rpartition("/")[2]):
                    used[match[2]] += file["size"]
        if not _is_local(filesystem):
            return used, self._quota.limit(REMOTE_LIMIT)
        free = shutil.disk_usage(root).free if Path(root).exists() else 0
        return used, self._quota.limit(limit_on_disk(used.total(), free))

    async def check(self) -> None:
        """Raises unless the current tenant may add a file."""
        self._require_shared()
        # While one request measures the usage, the others go by the last measurement, if there is one.
        if not (self._counting.locked() and self._limit < math.inf):
            async with self._counting:
                began = time.monotonic()
                if began > self._counted + COUNT_SECONDS:
                    with suppress(ApiError):  # during an outage a job is still accepted, and its files are put later
                        self._used, self._limit = await self._run(self._measure_usage)
                    ended = time.monotonic()
                    self._counted = ended + 10 * (ended - began)  # a large store is slow to list, so list it rarely
        tenant_bytes = self._used[_tenant_tag()]
        if refusal := self._quota.refusal(self._limit, self._used.total(), tenant_bytes, "--media-store"):
            raise refusal

    async def put(self, data: bytes, extension: str, expires: float | None = None) -> str:
        """Stores a file for the current tenant, and returns its name. Call `check` before generating the file."""
        expiry = int(expires or time.time() + self.lifetime) + 1
        name = f"{expiry}-{_tenant_tag()}{secrets.token_hex(13)}.{extension}"

        def write(filesystem: Any, root: str) -> None:
            self._make_folder(filesystem, root)
            try:
                filesystem.pipe_file(f"{root}/{name}", data)
                if _is_local(filesystem):
                    disk.sync(Path(root, name))
            except OSError as error:
                with suppress(OSError):
                    filesystem.rm_file(f"{root}/{name}")
                if isinstance(error, FileNotFoundError):  # this must not reach the client as a 404
                    raise OSError("the folder was deleted") from error
                raise

        self._used[_tenant_tag()] += len(data)
        await self._run(write)
        return name

    async def get(self, name: str) -> bytes:
        if not (match := _NAME.fullmatch(name)) or int(match[1]) < time.time():
            raise _not_found()
        try:
            return await self._run(lambda filesystem, root: bytes(filesystem.cat_file(f"{root}/{name}")))
        except ApiError:
            self._require_shared()  # another router may have it
            raise

    async def delete(self, names: list[str]) -> None:
        def remove(filesystem: Any, root: str) -> None:
            for name in names:
                with suppress(FileNotFoundError):
                    filesystem.rm_file(f"{root}/{name}")

        if names:
            await self._run(remove)
            self._counted = -math.inf

    async def purge(self) -> None:
        """Deletes expired files. Files whose names are not of Baton's form are left alone."""

        def expired(filesystem: Any, root: str) -> list[str]:
            filesystem.invalidate_cache(root)
            names = (_NAME.fullmatch(path.rpartition("/")[2]) for path in filesystem.ls(root, detail=False))
            return [match[0] for match in names if match and int(match[1]) < time.time()]

        if self._opened is not None or await asyncio.to_thread(os.path.exists, self._url):
            await self.delete(await self._run(expired))


def _tenant_tag() -> str:
    return sha256(f"file of {TENANT.get()}".encode()).hexdigest()[:6]


def _is_local(filesystem: Any) -> bool:
    return bool(getattr(filesystem, "local_file", False))


def _not_found() -> ApiError:
    return ApiError(404, "There is no such file: it was deleted, or has expired.", code="file_not_found")
