"""Builds each job's logits processors on its tenant's threads, since a grammar can take seconds to compile."""

import asyncio

from baton.engine.core.sequence import Sequence
from baton.engine.sample.logits_processors import LogitsProcessorError, LogitsProcessors
from baton.protocol.messages import SANDBOX_FAILED
from baton.runtime.isolation.sandbox import SandboxError, TimedOut
from baton.runtime.isolation.tenants import TENANT
from baton.runtime.isolation.threads import on_tenant_thread
from baton.worker.component import Component, WorkerContext
from baton.worker.job_table import JobTable


class LogitsProcessorSetup(Component):
    """Gives an accepted job its logits processors, and closes them when it ends. Other jobs are stepped meanwhile."""

    def __init__(self, context: WorkerContext) -> None:
        self._factory = context.engine.logits_processors_factory
        self._jobs = context.jobs
        self._wake = context.wake
        self._building: dict[Sequence, asyncio.Task[None]] = {}

    def on_accepted(self, sequence: Sequence) -> None:
        if sequence.job.has_logits_processors:
            self._building[sequence] = asyncio.create_task(self._build(sequence))

    def on_ended(self, sequence: Sequence) -> None:
        if task := self._building.pop(sequence, None):
            task.cancel()
        if sequence.logits_processors:
            self._factory.close(sequence.logits_processors)

    async def _build(self, sequence: Sequence) -> None:
        TENANT.set(sequence.job.tenant)
        built: list[LogitsProcessors] = []  # A cancelled await loses its result, which must still be closed.
        try:
            await on_tenant_thread(lambda: built.append(self._factory(sequence.job)))
        except asyncio.CancelledError:
            for logits_processors in built:
                self._factory.close(logits_processors)
            raise
        except Exception as error:
            del self._building[sequence]
            if isinstance(error, LogitsProcessorError):
                self._jobs.fail(sequence, str(error), own_fault=True)
            else:
                self._jobs.fail(sequence, f"{SANDBOX_FAILED}: {error}")
        else:
            del self._building[sequence]
            sequence.logits_processors = built[0]
            self._wake()


def end_after_fault(jobs: JobTable, sequence: Sequence, reason: str) -> None:
    """Ends a job for which a step could not sample a token.

    If only the sandbox of its grammar was late or failed, the router tries again, since that may well succeed.
    """
    matcher = sequence.logits_processors.matcher if sequence.logits_processors else None
    error = matcher.error if matcher else None
    if isinstance(error, TimedOut):
        jobs.give_back(sequence, is_late=True)
    elif isinstance(error, SandboxError):
        jobs.fail(sequence, f"{SANDBOX_FAILED}: {error}")
    else:
        jobs.fail(sequence, reason, own_fault=True)
