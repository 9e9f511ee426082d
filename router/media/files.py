"""The files that pools have made, under an fsspec URL that all routers share.

A name says when its file expires, and is too random to guess. So no index is needed.
"""

import asyncio
import os
import re
import secrets
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from protocol.startup import StartupError, first_line
from router.errors import ApiError

T = TypeVar("T")

_NAME = re.compile(r"(\d{1,12})-[0-9a-f]{32}\.(png|jpeg|webp|mp4)")


class Files:
    def __init__(self, url: str, lifetime: float, prepare: Callable[[], object] = lambda: None) -> None:
        self._prepare = prepare
        self.lifetime = lifetime
        self._url = url
        self._opened: tuple[Any, str] | None = None

    def open(self) -> tuple[Any, str]:
        """A router that makes no files never gets here, and need not spend the memory."""
        if self._opened is None:
            import fsspec

            try:
                self._prepare()
                system, root = fsspec.core.url_to_fs(self._url)
                system.makedirs(root, exist_ok=True)
            except Exception as error:  # each file system raises its own kinds, and the URL may hold a password
                cause = first_line(error) if isinstance(error, ImportError) else type(error).__name__
                raise StartupError(f"cannot use --media-store ({cause}); correct it") from None
            self._opened = system, root.rstrip("/")
        return self._opened

    async def _run(self, work: Callable[[Any, str], T]) -> T:
        try:
            return await asyncio.to_thread(lambda: work(*self.open()))
        except FileNotFoundError:
            raise _not_found() from None
        except Exception as error:  # as above
            message = f"The media store is not available ({type(error).__name__}); try again."
            raise ApiError(503, message, code="store_unavailable") from None

    async def put(self, data: bytes, extension: str, expires: float | None = None) -> str:
        name = f"{int(expires or time.time() + self.lifetime) + 1}-{secrets.token_hex(16)}.{extension}"

        def write(system: Any, root: str) -> None:
            system.makedirs(root, exist_ok=True)
            system.pipe_file(f"{root}/{name}", data)

        await self._run(write)
        return name

    async def get(self, name: str) -> bytes:
        if not (match := _NAME.fullmatch(name)) or int(match[1]) < time.time():
            raise _not_found()
        return await self._run(lambda system, root: bytes(system.cat_file(f"{root}/{name}")))

    async def delete(self, names: list[str]) -> None:
        def remove(system: Any, root: str) -> None:
            for name in names:
                with suppress(FileNotFoundError):
                    system.rm_file(f"{root}/{name}")

        if names:
            await self._run(remove)

    async def purge(self) -> None:
        """Leaves alone whatever else is there."""

        def expired(system: Any, root: str) -> list[str]:
            system.invalidate_cache(root)
            names = (_NAME.fullmatch(path.rpartition("/")[2]) for path in system.ls(root, detail=False))
            return [match[0] for match in names if match and int(match[1]) < time.time()]

        if self._opened is not None or await asyncio.to_thread(os.path.exists, self._url):
            await self.delete(await self._run(expired))


def _not_found() -> ApiError:
    return ApiError(404, "There is no such file: it was deleted, or has expired.", code="file_not_found")
