"""Chooses the running jobs to preempt when one tenant fills the workers while another waits."""

from collections.abc import Iterator
from itertools import chain

from baton.router.cluster.fair_queue import FairQueue, TenantQueue
from baton.router.cluster.generation import Generation, GenerationState

PREEMPT_SECONDS = 0.02
"""How long a job waits for room before a tenant that has more than its share must give some up."""
REPEAT_SECONDS = 0.09
"""The room takes a step to come free, so a tenant causes at most one preemption in this time."""


def jobs_to_preempt(queue: FairQueue[Generation], now: float) -> Iterator[Generation]:
    """For each tenant whose next job has waited too long, yields the youngest job of a tenant over its share."""
    for tenant in list(queue.tenants.values()):
        blocked = next((each for each in tenant.waiting if not (each.done or each.waits_for_leader)), None)
        if not (blocked and blocked.state is GenerationState.NO_ROOM and blocked.waiting_since < now - PREEMPT_SECONDS):
            continue
        if now - tenant.last_preemption < REPEAT_SECONDS:
            continue
        wanted = (len(tenant.running) + 1) / blocked.weight
        others = [other for other in queue.tenants.values() if _seats(other) > wanted]
        others.sort(key=_seats, reverse=True)
        workers = blocked.possible_workers() if others else []
        youngest = chain.from_iterable(reversed(other.running) for other in others)
        turn = blocked.rank.tenant_priority, tenant.served
        # Beam searches come last, because a preempted search starts again from the beginning.
        for running in sorted(youngest, key=lambda each: each.job.sampling.beams > 0):
            # The room must go to the blocked job, and not straight back to the one that gave it up.
            goes_later = (running.rank.tenant_priority, queue.tenants[running.tenant].served) > turn
            if goes_later and running.decode_worker in workers:
                tenant.last_preemption = now
                yield running
                break


def _seats(tenant: TenantQueue[Generation]) -> float:
    """Returns how many jobs a tenant has on workers, divided by its weight."""
    return len(tenant.running) / next(iter(tenant.running)).weight if tenant.running else 0.0
