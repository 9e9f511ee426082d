"""Videos that no connection waits for.

The router that holds a job's lease sees it through, and another can take over.
"""

import asyncio
import logging
import secrets
import time
from contextlib import ExitStack, suppress
from itertools import count
from typing import NoReturn

import msgspec

from baton.protocol.media import GenerateVideo
from baton.router.apis.openai.responses.background import BEAT_SECONDS, LEASE_SECONDS, PURGE_BEATS
from baton.router.apis.openai.responses.records import FORMAT, decode, encode
from baton.router.errors import ApiError
from baton.router.http.bodies import Json
from baton.router.http.state import AppState
from baton.router.store.interface import FIRST_FENCE, Claim, Record, Store, StoreDown
from baton.router.store.quota import StoreFull
from baton.router.tenancy import Caller
from baton.runtime.isolation.tenants import TENANT
from baton.runtime.isolation.threads import on_tenant_thread

log = logging.getLogger(__name__)


class StoredVideo(msgspec.Struct):
    video: Json
    files: list[str] = []
    format: int = FORMAT


class VideoWork(msgspec.Struct):
    video_task: GenerateVideo = msgspec.field(name="film")
    format: int = FORMAT


class VideoEntry(msgspec.Struct):
    """Of a job's log. The first says that it is queued."""

    progress: int | None = None
    format: int = FORMAT


class _Fenced(Exception):
    """The job was deleted, or is another router's now."""


class _Run:
    def __init__(self, app_state: AppState, store: Store, claim: Claim, video: Json, entries: int) -> None:
        self._app_state = app_state
        self._store = store
        self._claim = claim
        self._video = video
        self._entries = entries
        self._progress: int | None = None
        self._files: list[str] = []

    @property
    def has_begun(self) -> bool:
        return self._progress is not None

    async def see_through(self, owner: str) -> None:
        TENANT.set(owner)
        making = asyncio.create_task(self._make())
        try:
            await self._follow(making)
        except _Fenced:
            with suppress(ApiError):  # the last write may have been made, and only its reply lost
                records = await self._store.chain(self._claim.id, 1)
                named = [name for record in records for name in decode(record.data, StoredVideo).files]
                await self._app_state.files.delete([name for name in self._files if name not in named])
        except asyncio.CancelledError:  # the router is ending, and another need not wait out the lease
            with suppress(StoreDown):
                await self._store.renew(self._claim.id, self._claim.fence, 0)
            raise
        finally:
            making.cancel()

    async def _make(self) -> Json:
        app_state, name = self._app_state, self._video["model"]

        def progress(fraction: float) -> None:
            self._progress = min(99, int(100 * fraction))

        video_task = (await on_tenant_thread(decode, self._claim.work, VideoWork)).video_task
        pool, left = app_state.worker_registry.expected_pool("video", name), self._video["expires_at"] - time.time()
        outcome = await app_state.dispatcher.run_task(
            pool.queue, pool.members, video_task, is_promised=True, patience=left, progress=progress
        )
        for file in outcome.files:
            self._files.append(await self._keep(file.data))
        size = f"{outcome.files[0].width}x{outcome.files[0].height}"
        return {"status": "completed", "progress": 100, "completed_at": int(time.time()), "size": size}

    async def _keep(self, data: bytes) -> str:
        """A video is too dear to lose to a short outage."""
        deadline = time.monotonic() + self._app_state.settings.recovery_timeout
        while True:
            try:
                return await self._app_state.files.put(data, "mp4", self._video["expires_at"])
            except ApiError as error:
                if isinstance(error, StoreFull) or time.monotonic() > deadline:
                    raise
                await asyncio.sleep(BEAT_SECONDS)

    async def _append(self, entry: bytes, data: bytes | None) -> bool:
        try:
            return await self._store.append(
                self._claim.id, self._claim.fence, self._entries, entry, LEASE_SECONDS, data
            )
        except StoreFull:  # the entry was written, and a job has at most a hundred small ones
            return True

    async def _follow(self, making: "asyncio.Task[Json]") -> None:
        """Writes the progress whenever it renews the lease, and then the end."""
        claim, written = self._claim, None
        while True:
            await asyncio.wait([making], timeout=BEAT_SECONDS)
            data = encode(StoredVideo(self._video | _ending(making), self._files)) if making.done() else None
            try:
                if data or self._progress != written:
                    entry = encode(VideoEntry(progress := self._progress))
                    is_ours = await self._append(entry, data)
                    self._entries, written = self._entries + 1, progress
                else:
                    is_ours = await self._store.renew(claim.id, claim.fence, LEASE_SECONDS)
            except StoreDown:
                await asyncio.sleep(BEAT_SECONDS)
                continue
            if not is_ours:
                raise _Fenced
            if data:
                return


def _ending(making: "asyncio.Task[Json]") -> Json:
    if (error := making.exception()) is None:
        return making.result()
    if not isinstance(error, ApiError):  # left as it is, it would be taken over and fail again without end
        log.error("a video job failed", exc_info=error)
        error = ApiError(500, "The router failed; its log has the details.")
    return {"status": "failed", "error": {"code": error.code or "server_error", "message": error.message}}


class VideoJobs:
    def __init__(self, app_state: AppState, store: Store | None) -> None:
        self._app_state = app_state
        self._store = store
        self._tasks: dict[asyncio.Task[None], _Run] = {}

    @property
    def store(self) -> Store:
        if self._store is None:
            raise ApiError(400, "Jobs need a store, and this router has --store none; use /v1/videos/generations.")
        return self._store

    async def create(self, owner: str, facts: Json, video_task: GenerateVideo, held: ExitStack) -> Json:
        """It takes over what `held` holds, until this router is done with the job."""
        now = time.time()
        id_ = f"video_{time.time_ns():016x}{secrets.token_hex(12)}"  # so that ids sort by age
        video = {"id": id_, "object": "video", "status": "queued", "progress": 0, "created_at": int(now)}
        video |= {"expires_at": int(now + self._app_state.files.lifetime), "completed_at": None, "error": None, **facts}
        claim = Claim(id_, FIRST_FENCE, await on_tenant_thread(encode, VideoWork(video_task)))
        record = Record(id_, owner, "", encode(StoredVideo(video)))
        await self.store.put(record, claim.work, encode(VideoEntry()), LEASE_SECONDS)
        kept = held.pop_all()
        self._spawn(claim, owner, video, 1).add_done_callback(lambda _: kept.close())
        return video

    def _spawn(self, claim: Claim, owner: str, video: Json, entries: int) -> "asyncio.Task[None]":
        run = _Run(self._app_state, self.store, claim, video, entries)
        self._tasks[task := asyncio.create_task(run.see_through(owner))] = run
        task.add_done_callback(self._tasks.pop)
        return task

    async def finish(self) -> None:
        """Waits for the jobs that a worker has begun, since another router would have to start them over."""
        if begun := [task for task, run in self._tasks.items() if run.has_begun]:
            await asyncio.wait(begun)

    async def find(self, caller: Caller, id_: str) -> StoredVideo:
        records = await self.store.chain(id_, 1) if id_.isascii() and id_.isidentifier() and len(id_) < 100 else []
        if not records or not caller.owns(records[0].owner):
            message = f"There is no video {id_[:100]!r}: it was deleted, or has expired."
            raise ApiError(404, message, param="video_id", code="video_not_found")
        return await self._current(records[0])

    async def _current(self, record: Record) -> StoredVideo:
        stored = decode(record.data, StoredVideo)
        written = await self.store.log(record.id, 0) if stored.video["status"] == "queued" else None
        if written and written.entries and (progress := decode(written.entries[-1], VideoEntry).progress) is not None:
            stored.video |= {"status": "in_progress", "progress": progress}
        return stored

    async def page(self, caller: Caller, after: str | None, most: int, newest_first: bool) -> list[Json]:
        owners = {caller.tenant, caller.digest.hex()}  # as in `Caller.owns`
        records = [each for owner in owners for each in await self.store.owned(owner, after, most, newest_first)]
        return [(await self._current(each)).video for each in sorted(records, reverse=newest_first)[:most]]

    async def delete(self, caller: Caller, id_: str) -> None:
        """A router that is working on it finds out when it next writes."""
        stored = await self.find(caller, id_)
        await self._app_state.files.delete(stored.files)
        await self.store.delete(id_)

    async def _take_over(self, store: Store) -> None:
        while claim := await store.claim(None, LEASE_SECONDS):
            records, written = await store.chain(claim.id, 1), await store.log(claim.id, 0)
            if records and written:
                log.info("taking over %s", claim.id)
                self._spawn(claim, records[0].owner, decode(records[0].data, StoredVideo).video, len(written.entries))

    async def tend(self) -> NoReturn:
        """Takes over the jobs whose routers are gone, and removes what has expired."""
        app_state, store = self._app_state, self._store
        try:
            for beat in count():
                await asyncio.sleep(BEAT_SECONDS)
                with suppress(ApiError):  # the requests that need the store say what is wrong with it
                    if store and app_state.started.is_set() and not app_state.is_draining:
                        await self._take_over(store)
                    if beat % max(1, min(PURGE_BEATS, int(app_state.files.lifetime))) == 0:
                        if store:
                            await store.purge()
                        await app_state.files.purge()
        finally:
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)
            if store:
                await store.close()
        raise AssertionError("the count never ends")
