"""The files that pools have made, under an fsspec URL that all routers share.

A name says when its file expires, has a short tag of the tenant that it is charged to, and is too random to guess.
So no index is needed.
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
"""The default for a store that is not on a disk of this machine."""
COUNT_SECONDS = 5.0
"""The files are counted again after this long, since other routers add and delete some too."""
_NAME = re.compile(r"(\d{1,12})-([0-9a-f]{6})[0-9a-f]{26}\.(png|jpeg|webp|mp4)")


class MediaFiles:
    def __init__(
        self,
        url: str,
        lifetime: float,
        quota: Quota,
        require_shared: Callable[[], None],
        prepare: Callable[[], object] = lambda: None,
    ) -> None:
        """`require_shared` raises if other routers of the cluster do not have these files."""
        self._quota, self._require_shared, self._prepare = quota, require_shared, prepare
        self._used: Counter[str | None] = Counter()
        self._limit, self._counted, self._counting = math.inf, -math.inf, asyncio.Lock()
        self.lifetime = lifetime
        self._url = url
        self._opened: tuple[Any, str] | None = None

    def open(self) -> tuple[Any, str]:
        """A router that makes no files never gets here, and need not spend the memory."""
        if self._opened is None:
            import fsspec

            try:
                system, root = fsspec.core.url_to_fs(self._url)
                self._make(system, root)
            except Exception as error:  # each file system raises its own kinds, and the URL may hold a password
                cause = first_line(error) if isinstance(error, ImportError) else type(error).__name__
                raise StartupError(f"cannot use --media-store ({cause}); correct it") from None
            self._opened = system, root.rstrip("/")
        return self._opened

    def _make(self, system: Any, root: str) -> None:
        self._prepare()
        try:
            system.makedirs(root, exist_ok=True)
        except OSError as error:
            if not disk.is_full(error):  # a router must start even so
                raise

    async def _run(self, work: Callable[[Any, str], T]) -> T:
        try:
            return await asyncio.to_thread(lambda: work(*self.open()))
        except FileNotFoundError:
            raise _not_found() from None
        except Exception as error:  # as above
            if disk.is_full(error):
                raise no_room("--media-store") from None
            message = f"The media store is not available ({type(error).__name__}); try again."
            raise ApiError(503, message, code="store_unavailable") from None

    def _count(self, system: Any, root: str) -> tuple[Counter[str | None], float]:
        """The bytes under each tenant's tag, and the limit for all."""
        self._make(system, root)
        system.invalidate_cache(root)
        used: Counter[str | None] = Counter()
        with suppress(FileNotFoundError):  # an object store has no empty folders
            for file in system.ls(root, detail=True):
                if match := _NAME.fullmatch(file["name"].rpartition("/")[2]):
                    used[match[2]] += file["size"]
        if not _is_local(system):
            return used, self._quota.limit(REMOTE_LIMIT)
        free = shutil.disk_usage(root).free if Path(root).exists() else 0
        return used, self._quota.limit(limit_on_disk(used.total(), free))

    async def check(self) -> None:
        """Raises unless the current tenant may add a file."""
        self._require_shared()
        if not (self._counting.locked() and self._limit < math.inf):  # while one request counts, others use the last
            async with self._counting:
                if (began := time.monotonic()) > self._counted + COUNT_SECONDS:
                    with suppress(ApiError):  # a job is taken during an outage, and its files wait for the end of that
                        self._used, self._limit = await self._run(self._count)
                    self._counted = time.monotonic() + 10 * (
                        time.monotonic() - began
                    )  # a large store is counted rarely
        if refusal := self._quota.refusal(self._limit, self._used.total(), self._used[_tag()], "--media-store"):
            raise refusal

    async def put(self, data: bytes, extension: str, expires: float | None = None) -> str:
        """The file is charged to the current tenant. `check` comes before the work that makes it."""
        name = f"{int(expires or time.time() + self.lifetime) + 1}-{_tag()}{secrets.token_hex(13)}.{extension}"

        def write(system: Any, root: str) -> None:
            self._make(system, root)
            try:
                system.pipe_file(f"{root}/{name}", data)
                if _is_local(system):
                    disk.sync(Path(root, name))
            except OSError as error:
                with suppress(OSError):
                    system.rm_file(f"{root}/{name}")
                if isinstance(error, FileNotFoundError):  # this must not reach the client as a 404
                    raise OSError("the folder was deleted") from error
                raise

        self._used[_tag()] += len(data)
        await self._run(write)
        return name

    async def get(self, name: str) -> bytes:
        if not (match := _NAME.fullmatch(name)) or int(match[1]) < time.time():
            raise _not_found()
        try:
            return await self._run(lambda system, root: bytes(system.cat_file(f"{root}/{name}")))
        except ApiError:
            self._require_shared()  # another router may have it
            raise

    async def delete(self, names: list[str]) -> None:
        def remove(system: Any, root: str) -> None:
            for name in names:
                with suppress(FileNotFoundError):
                    system.rm_file(f"{root}/{name}")

        if names:
            await self._run(remove)
            self._counted = -math.inf

    async def purge(self) -> None:
        """Leaves alone whatever else is there."""

        def expired(system: Any, root: str) -> list[str]:
            system.invalidate_cache(root)
            names = (_NAME.fullmatch(path.rpartition("/")[2]) for path in system.ls(root, detail=False))
            return [match[0] for match in names if match and int(match[1]) < time.time()]

        if self._opened is not None or await asyncio.to_thread(os.path.exists, self._url):
            await self.delete(await self._run(expired))


def _tag() -> str:
    return sha256(f"file of {TENANT.get()}".encode()).hexdigest()[:6]


def _is_local(system: Any) -> bool:
    return bool(getattr(system, "local_file", False))


def _not_found() -> ApiError:
    return ApiError(404, "There is no such file: it was deleted, or has expired.", code="file_not_found")
