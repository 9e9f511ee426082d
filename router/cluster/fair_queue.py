"""The order in which waiting jobs are offered to workers, and who gives way when there is no room.

Recovered jobs go first. Then tenants take turns: the one with the operator's best priority, then the one with the
fewest jobs on workers. Within a tenant, the lowest `priority` goes first, and then the earliest.
"""

from bisect import insort
from collections.abc import Callable, Iterator
from heapq import heapify, heappop, heapreplace
from itertools import chain, count

from baton.router.cluster.generation import Generation


class _Tenant:
    def __init__(self) -> None:
        self.waiting: list[Generation] = []
        self.running: dict[Generation, None] = {}
        """In the order in which they began."""
        self.last_turn = 0

    def place_of(self, generation: Generation) -> tuple[bool, int, int, int, int]:
        rank = generation.rank
        return not generation.job.recovered, rank.of_tenant, len(self.running), self.last_turn, rank.arrival


class FairQueue:
    def __init__(self) -> None:
        self._tenants: dict[str, _Tenant] = {}
        self._turns = count(1)

    def __iter__(self) -> Iterator[Generation]:
        waiting = chain.from_iterable([tenant.waiting for tenant in self._tenants.values()])
        return (generation for generation in waiting if not generation.done)

    def __bool__(self) -> bool:
        return any(tenant.waiting for tenant in self._tenants.values())

    def add(self, generation: Generation) -> None:
        if (tenant := self._tenants.get(generation.job.tenant)) is None:
            tenant = self._tenants[generation.job.tenant] = _Tenant()
        insort(tenant.waiting, generation, key=lambda queued: (not queued.job.recovered, queued.rank))

    def began(self, generation: Generation) -> None:
        tenant = self._tenants[generation.job.tenant]
        tenant.running[generation], tenant.last_turn = None, next(self._turns)

    def ended(self, generation: Generation) -> None:
        del self._tenants[generation.job.tenant].running[generation]

    def offer(self, try_start: Callable[[Generation], bool]) -> None:
        """Goes through the jobs in order, and keeps those that do not start."""
        heads = []
        for name, tenant in list(self._tenants.items()):
            if tenant.waiting:
                jobs, tenant.waiting = iter(tenant.waiting), []
                heads.append((tenant.place_of(first := next(jobs)), name, first, jobs))
            elif not tenant.running:
                del self._tenants[name]
        heapify(heads)
        while heads:
            _, name, generation, jobs = heads[0]
            tenant = self._tenants[name]
            for each in chain([generation], jobs) if len(heads) == 1 else [generation]:
                if not (each.done or try_start(each)):
                    tenant.waiting.append(each)
            if following := next(jobs, None):
                heapreplace(heads, (tenant.place_of(following), name, following, jobs))
            else:
                heappop(heads)

    def beyond(self, most_requests: int) -> Iterator[Generation]:
        """The first jobs of the requests to refuse, each from the end of the tenant with the most jobs here.

        A request counts once, for as long as its first job waits.
        """
        if sum(len(tenant.waiting) for tenant in self._tenants.values()) <= most_requests:
            return
        firsts = [generation for generation in self if generation.rank.number == 0]
        refusable = [each for each in firsts if not (each.job.recovered or each.consumer.has_begun)]
        for _ in range(min(len(firsts) - most_requests, len(refusable))):
            lasts = {each.job.tenant: each for each in refusable}
            victim = max(lasts.values(), key=lambda last: (len(self._tenants[last.job.tenant].waiting), last.rank))
            refusable.remove(victim)
            yield victim

    def in_the_way(self, is_overdue: Callable[[Generation], bool]) -> Iterator[Generation]:
        """For each tenant whose next job is overdue, the youngest running job of one that has more than its share."""
        for tenant in list(self._tenants.values()):
            wanting = next((each for each in tenant.waiting if not (each.done or each.follows)), None)
            if wanting is None or not (wanting.lacks_room and is_overdue(wanting)):
                continue
            others = [other for other in self._tenants.values() if len(other.running) > len(tenant.running) + 1]
            others.sort(key=lambda other: len(other.running), reverse=True)
            workers = wanting.possible_workers() if others else []
            youngest = chain.from_iterable(reversed(other.running) for other in others)
            for running in sorted(youngest, key=lambda each: each.job.sampling.beams > 0):  # a search would start again
                if running.decode_worker in workers and running.rank.of_tenant >= wanting.rank.of_tenant:
                    yield running
                    break
