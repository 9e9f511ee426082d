"""Prepares each job's steering on its tenant's threads, since a grammar can take seconds to compile."""

import asyncio
from collections.abc import Callable

from engine.sequence import Sequence
from engine.steering import Steering, SteeringError, Steerings
from protocol.isolation.sandbox import SandboxError, TimedOut
from protocol.isolation.tenants import TENANT
from protocol.isolation.threads import on_tenant_thread
from protocol.messages import SANDBOX_FAILED


class SteeredJobs:
    def __init__(
        self,
        steerings: Steerings,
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
        made: list[Steering] = []
        try:
            await on_tenant_thread(lambda: made.append(self._steerings(sequence.job)))
        except asyncio.CancelledError:
            for steering in made:
                self._steerings.close(steering)
            raise
        except Exception as error:
            del self._preparing[sequence]
            is_own_fault = isinstance(error, SteeringError)
            self._fail(sequence, str(error) if is_own_fault else f"{SANDBOX_FAILED}: {error}", is_own_fault)
        else:
            del self._preparing[sequence]
            sequence.steering = made[0]
            self._changed()

    def fault(self, sequence: Sequence, reason: str) -> None:
        """A step could not sample the job's token. If only its sandbox failed, another attempt may well succeed."""
        matcher = sequence.steering.matcher if sequence.steering else None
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
        if sequence.steering:
            self._steerings.close(sequence.steering)
