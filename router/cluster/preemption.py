"""Chooses the running jobs to preempt when one tenant fills the workers while another waits."""

from collections.abc import Iterator
from itertools import chain

from baton.router.cluster.fair_queue import FairQueue
from baton.router.cluster.generation import Generation, GenerationState

PREEMPT_SECONDS = 0.2
"""How long a job waits for room before a tenant that has more than its share must give some up."""


def jobs_to_preempt(queue: FairQueue[Generation], now: float) -> Iterator[Generation]:
    """For each tenant whose next job has waited too long, yields the youngest job of a tenant over its share."""
    for tenant in list(queue.tenants.values()):
        blocked = next((each for each in tenant.waiting if not (each.done or each.waits_for_leader)), None)
        if not (blocked and blocked.state is GenerationState.NO_ROOM and now - blocked.waiting_since > PREEMPT_SECONDS):
            continue
        others = [other for other in queue.tenants.values() if len(other.running) > len(tenant.running) + 1]
        others.sort(key=lambda other: len(other.running), reverse=True)
        workers = blocked.possible_workers() if others else []
        youngest = chain.from_iterable(reversed(other.running) for other in others)
        # Beam searches come last, because a preempted search starts again from the beginning.
        for running in sorted(youngest, key=lambda each: each.job.sampling.beams > 0):
            if running.decode_worker in workers and running.rank.tenant_priority >= blocked.rank.tenant_priority:
                yield running
                break
