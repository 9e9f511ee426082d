"""Runs durable jobs, such as background responses and videos, and takes over those whose routers are gone."""

import asyncio
import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from typing import NoReturn

from baton.router.errors import ApiError, router_failed
from baton.router.jobs.lease import RENEW_SECONDS, ClaimedJob, Lease, LeaseLost, claim
from baton.router.store.interface import Store

log = logging.getLogger(__name__)

PURGE_SECONDS = 60.0
"""The time between two removals of expired records."""


class DurableJob(ABC):
    """One router's turn at one job. Its writes go through its lease, which it must renew while it runs."""

    lease: Lease

    @abstractmethod
    async def run(self) -> None:
        """Does the work, and stores the result."""

    @abstractmethod
    async def fail(self, error: ApiError) -> None:
        """Stores the job as failed."""

    async def lease_lost(self) -> None:  # noqa: B027
        """Removes whatever the job has left outside its record."""

    @property
    def is_worth_finishing(self) -> bool:
        """Whether a draining router should finish the job, because another would have to start it over."""
        return False


class JobRunner:
    """Runs one kind of job, from one store. `resume` makes a job of that kind from what another router stored."""

    def __init__(
        self,
        kind: str,
        store: Store,
        resume: Callable[[ClaimedJob], Awaitable[DurableJob]],
        purge_seconds: float = PURGE_SECONDS,
    ) -> None:
        self.store = store
        self._kind = kind
        self._resume = resume
        self._purge_seconds = purge_seconds
        self._jobs: dict[asyncio.Task[None], DurableJob] = {}
        self._is_draining = False

    def start(self, job: DurableJob, held: ExitStack | None = None) -> None:
        """Starts a job. `held` is closed when this router is done with the job."""
        task = asyncio.create_task(self._run_job(job))
        self._jobs[task] = job
        task.add_done_callback(self._jobs.pop)
        if held:
            task.add_done_callback(lambda _: held.close())

    async def _run_job(self, job: DurableJob) -> None:
        try:
            await _run_or_fail(job)
        except LeaseLost:
            log.info("%s is no longer this router's", job.lease.job_id)
            await job.lease_lost()
        except asyncio.CancelledError:
            await job.lease.release()
            raise

    async def run(self, has_workers: asyncio.Event) -> NoReturn:
        """Takes over the jobs whose leases have run out, and removes expired records."""
        last_problem, purge_at = None, 0.0
        try:
            while True:
                if self._is_draining:
                    self._hand_over(lambda job: not job.is_worth_finishing)
                try:
                    if time.monotonic() >= purge_at:
                        purge_at = time.monotonic() + self._purge_seconds
                        await self.store.purge()
                    while has_workers.is_set() and not self._is_draining and (claimed := await claim(self.store)):
                        self.start(await self._resume(claimed))
                    last_problem = None
                except ApiError as error:
                    if error.message != last_problem:
                        log.warning("cannot take over %s: %s", self._kind, last_problem := error.message)
                await asyncio.sleep(RENEW_SECONDS)
        finally:
            self._hand_over(lambda job: True)
            await asyncio.gather(*self._jobs, return_exceptions=True)
            await self.store.close()

    def _hand_over(self, is_chosen: Callable[[DurableJob], bool]) -> None:
        for task, job in self._jobs.items():
            if is_chosen(job) and not task.cancelling():
                task.cancel()

    def drain(self) -> None:
        """Takes over no more jobs, and leaves to other routers those that are not worth finishing here."""
        self._is_draining = True

    async def finish(self) -> None:
        """Waits for the jobs that are worth finishing."""
        if tasks := [task for task, job in self._jobs.items() if job.is_worth_finishing]:
            await asyncio.wait(tasks)


async def _run_or_fail(job: DurableJob) -> None:
    """Any error ends the job. Left unfinished, it would be taken over and fail again without end."""
    try:
        await job.run()
    except LeaseLost:
        raise
    except ApiError as error:
        await job.fail(error)
    except Exception:
        log.exception("%s failed", job.lease.job_id)
        await job.fail(router_failed())
