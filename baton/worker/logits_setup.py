"""Prepares each job's steering on its tenant's threads, since a grammar can take seconds to compile."""

import asyncio
from collections.abc import Callable

from baton.engine.core.sequence import Sequence
from baton.engine.sample.logits_processors import LogitsProcessorError, LogitsProcessors, LogitsProcessorsFactory
from baton.protocol.messages import SANDBOX_FAILED
from baton.runtime.isolation.sandbox import SandboxError, TimedOut
from baton.runtime.isolation.tenants import TENANT
from baton.runtime.isolation.threads import on_tenant_thread


class LogitsProcessorSetup:
    def __init__(
        self,
        steerings: LogitsProcessorsFactory,
        fail: Callable[[Sequence, str, bool], None],
        give_back: Callable[[Sequence], None],
        changed: Callable[[], None],
    ) -> None:
        """`fail` also hears whether the job itself is at fault."""
        self._steerings = steerings
        self._fail = fail
        self._give_back = give_back
        self._changed = changed
        self._preparing: dict[Sequence, asyncio.Task[None]] = {}

    def begin(self, sequence: Sequence) -> None:
        self._preparing[sequence] = asyncio.create_task(self._prepare(sequence))

    async def _prepare(self, sequence: Sequence) -> None:
        TENANT.set(sequence.job.tenant)
        made: list[LogitsProcessors] = []
        try:
            await on_tenant_thread(lambda: made.append(self._steerings(sequence.job)))
        except asyncio.CancelledError:
            for logits_processors in made:
                self._steerings.close(logits_processors)
            raise
        except Exception as error:
            del self._preparing[sequence]
            is_own_fault = isinstance(error, LogitsProcessorError)
            self._fail(sequence, str(error) if is_own_fault else f"{SANDBOX_FAILED}: {error}", is_own_fault)
        else:
            del self._preparing[sequence]
            sequence.logits_processors = made[0]
            self._changed()

    def fault(self, sequence: Sequence, reason: str) -> None:
        """A step could not sample the job's token. If only its sandbox failed, another attempt may well succeed."""
        matcher = sequence.logits_processors.matcher if sequence.logits_processors else None
        error = matcher.error if matcher else None
        if isinstance(error, TimedOut):
            self._give_back(sequence)
        elif isinstance(error, SandboxError):
            self._fail(sequence, f"{SANDBOX_FAILED}: {error}", False)
        else:
            self._fail(sequence, reason, True)

    def drop(self, sequence: Sequence) -> None:
        if task := self._preparing.pop(sequence, None):
            task.cancel()
        if sequence.logits_processors:
            self._steerings.close(sequence.logits_processors)
