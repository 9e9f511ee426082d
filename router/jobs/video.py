"""Video jobs, which no connection waits for. A router that takes one over has it generated again from the start."""

import asyncio
import logging
import secrets
import time
from contextlib import ExitStack, suppress
from typing import NoReturn

import msgspec

from baton.protocol.media import GenerateVideo
from baton.router.errors import ApiError
from baton.router.jobs.lease import RENEW_SECONDS, ClaimedJob, Lease
from baton.router.jobs.runner import PURGE_SECONDS, DurableJob, JobRunner
from baton.router.jobs.stored_format import FORMAT, decode, encode
from baton.router.serving.core import ServingCore
from baton.router.store.interface import Record, Store
from baton.router.store.media_files import MediaFiles
from baton.router.store.quota import StoreFull
from baton.router.tenancy import Caller
from baton.router.validation import Json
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
    """An entry of a job's log. The first has no progress, which means that the job is queued."""

    progress: int | None = None
    format: int = FORMAT


class VideoJob(DurableJob):
    def __init__(self, core: ServingCore, files: MediaFiles, lease: Lease, record: Record, task: GenerateVideo) -> None:
        self.lease = lease
        self._core = core
        self._files = files
        self._owner = record.owner
        self._video = decode(record.data, StoredVideo).video
        self._task = task
        self._progress: int | None = None
        self._file_names: list[str] = []

    @property
    def is_worth_finishing(self) -> bool:
        return self._progress is not None

    async def run(self) -> None:
        """While the video is being generated, this writes its progress or renews the lease."""
        TENANT.set(self._owner)
        generating, written = asyncio.create_task(self._generate()), None
        try:
            while True:
                await asyncio.wait([generating], timeout=RENEW_SECONDS)
                if generating.done():
                    break
                if self._progress == written:
                    await self.lease.renew()
                    continue
                written = self._progress
                with suppress(StoreFull):  # the entry was written, and a job has at most a hundred small ones
                    await self.lease.append(encode(VideoEntry(written)))
        finally:
            generating.cancel()
        size = generating.result()
        await self._end({"status": "completed", "progress": 100, "completed_at": int(time.time()), "size": size})

    async def _generate(self) -> str:
        """Generates and stores the job's files, and returns their size in pixels."""

        def progress(fraction: float) -> None:
            self._progress = min(99, int(100 * fraction))

        pool = self._core.worker_registry.expected_pool("video", self._video["model"])
        left = self._video["expires_at"] - time.time()
        result = await self._core.dispatcher.run_task(
            pool.queue, pool.members, self._task, is_promised=True, no_worker_timeout=left, on_progress=progress
        )
        for file in result.files:
            self._file_names.append(await self._store_file(file.data))
        return f"{result.files[0].width}x{result.files[0].height}"

    async def _store_file(self, data: bytes) -> str:
        """Tries again for a while, because a video costs too much to lose to a short outage."""
        deadline = time.monotonic() + self._core.settings.recovery_timeout
        while True:
            try:
                return await self._files.put(data, "mp4", self._video["expires_at"])
            except ApiError as error:
                if isinstance(error, StoreFull) or time.monotonic() > deadline:
                    raise
                await asyncio.sleep(RENEW_SECONDS)

    async def fail(self, error: ApiError) -> None:
        await self._end({"status": "failed", "error": {"code": error.code or "server_error", "message": error.message}})

    async def _end(self, fields: Json) -> None:
        result = StoredVideo(self._video | fields, self._file_names)
        await self.lease.append(encode(VideoEntry(self._progress)), encode(result))

    async def lease_lost(self) -> None:
        """The files that the record names are kept: the last write may have been made, and only its reply lost."""
        with suppress(ApiError):
            records = await self.lease.store.chain(self.lease.job_id, 1)
            named = [name for record in records for name in decode(record.data, StoredVideo).files]
            await self._files.delete([name for name in self._file_names if name not in named])


class VideoJobs:
    """Creates, finds, lists and deletes video jobs."""

    def __init__(self, core: ServingCore, files: MediaFiles, store: Store | None) -> None:
        self._core = core
        self._files = files
        self._purge_seconds = max(RENEW_SECONDS, min(PURGE_SECONDS, files.lifetime))
        self.runner = JobRunner("video jobs", store, self._resume, self._purge_seconds) if store else None

    @property
    def store(self) -> Store:
        if self.runner is None:
            raise ApiError(400, "Jobs need a store, and this router has --store none; use /v1/videos/generations.")
        return self.runner.store

    async def create(self, owner: str, fields: Json, video_task: GenerateVideo, held: ExitStack) -> Json:
        """Stores and starts a job. The job takes over what `held` holds, until this router is done with it."""
        now = time.time()
        id_ = f"video_{time.time_ns():016x}{secrets.token_hex(12)}"  # the time comes first, so that ids sort by age
        video = {"id": id_, "object": "video", "status": "queued", "progress": 0, "created_at": int(now)}
        video |= {"expires_at": int(now + self._files.lifetime), "completed_at": None, "error": None, **fields}
        work = await on_tenant_thread(encode, VideoWork(video_task))
        record = Record(id_, owner, "", encode(StoredVideo(video)))
        lease = await Lease.create(self.store, record, work, encode(VideoEntry()))
        assert self.runner
        self.runner.start(VideoJob(self._core, self._files, lease, record, video_task), held.pop_all())
        return video

    async def _resume(self, claimed: ClaimedJob) -> VideoJob:
        log.info("taking over %s", claimed.record.id)
        work = await asyncio.to_thread(decode, claimed.work, VideoWork)
        return VideoJob(self._core, self._files, claimed.lease, claimed.record, work.video_task)

    async def find(self, caller: Caller, id_: str) -> StoredVideo:
        records = await self.store.chain(id_, 1) if id_.isascii() and id_.isidentifier() and len(id_) < 100 else []
        if not records or not caller.owns(records[0].owner):
            message = f"There is no video {id_[:100]!r}: it was deleted, or has expired."
            raise ApiError(404, message, param="video_id", code="video_not_found")
        return await self._with_progress(records[0])

    async def _with_progress(self, record: Record) -> StoredVideo:
        stored = decode(record.data, StoredVideo)
        written = await self.store.log(record.id, 0) if stored.video["status"] == "queued" else None
        if written and written.entries and (progress := decode(written.entries[-1], VideoEntry).progress) is not None:
            stored.video |= {"status": "in_progress", "progress": progress}
        return stored

    async def page(self, caller: Caller, after: str | None, limit: int, newest_first: bool) -> list[Json]:
        owners = {caller.tenant, caller.digest.hex()}  # the same two that `Caller.owns` accepts
        records = [each for owner in owners for each in await self.store.owned(owner, after, limit, newest_first)]
        return [(await self._with_progress(each)).video for each in sorted(records, reverse=newest_first)[:limit]]

    async def delete(self, caller: Caller, id_: str) -> None:
        """A router that is working on the job finds out when it next writes."""
        stored = await self.find(caller, id_)
        await self._files.delete(stored.files)
        await self.store.delete(id_)

    async def purge_files(self) -> NoReturn:
        """Removes expired videos and images."""
        while True:
            await asyncio.sleep(RENEW_SECONDS)
            with suppress(ApiError):  # the requests that need the files say what is wrong with their storage
                await self._files.purge()
            await asyncio.sleep(self._purge_seconds - RENEW_SECONDS)
