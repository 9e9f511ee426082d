"""The order in which waiting jobs and media tasks are offered to workers, and which are refused when too many wait.

Recovered entries go first. Then comes the tenant with the best priority from the operator, and among equals the one
that has been served least: the fewest tokens, divided by its weight (a virtual token counter). A media task counts as
one token. Within a tenant, the lowest `priority` goes first, and then the earliest arrival.

Only what a tenant gets while others wait is held against it, and it saves nothing up while it does not wait.
"""

from bisect import bisect_right, insort
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from heapq import heapify, heappop, heapreplace
from itertools import chain
from typing import Generic, NamedTuple, Protocol, TypeVar

from baton.router.errors import ApiError

LOOK_AHEAD = 32
"""How many entries of one group may fail to start before a pass skips the rest. It keeps a long queue cheap."""


class Rank(NamedTuple):
    """An entry's sort key in the queue. Lower goes first."""

    tenant_priority: int
    priority: int
    arrival: int
    number: int
    """The entry's index among the jobs of its request."""
    choice: int = 0
    """Its index among the jobs of its prompt."""


class QueueEntry(Protocol):
    """Work that waits for a worker: a `Generation` or a `MediaTask`."""

    tenant: str
    rank: Rank
    weight: float

    @property
    def done(self) -> bool:
        """Whether it has finished, failed or been cancelled. The queue then skips it, and later drops it."""

    @property
    def goes_first(self) -> bool:
        """Whether it has had its turn and lost its worker, so that it goes before all that have not."""

    @property
    def can_be_shed(self) -> bool:
        """Whether a full queue may still refuse it."""

    @property
    def group(self) -> Hashable | None:
        """A key shared by entries that wait for the same thing, as all of one request do.

        It is None if neither this entry nor the later choices of its prompt may be offered yet.
        """

    def try_start(self, now: float) -> bool:
        """Begins an attempt if a worker has room for it, and returns whether it did."""

    def check_timeouts(self, now: float) -> ApiError | None:
        """Returns the error to fail with if it should wait no longer."""

    def fail(self, error: ApiError) -> None: ...


E = TypeVar("E", bound=QueueEntry)


def _request_of(entry: QueueEntry) -> tuple[int, ...]:
    return not entry.goes_first, *entry.rank[:3]


def _prompt_of(entry: QueueEntry) -> tuple[int, ...]:
    return *_request_of(entry), entry.rank.number - entry.rank.choice


class TenantQueue(Generic[E]):
    def __init__(self, last_turn: int, served: float) -> None:
        self.served = served
        """The tokens that the tenant has had, divided by its weight."""
        self.waiting: list[E] = []
        self.running: dict[E, None] = {}
        """The entries that are on workers, in the order in which they began."""
        self.last_turn = last_turn
        self.last_preemption = 0.0
        """When another tenant's job was last preempted for this one."""

    def turn_key(self, entry: E) -> tuple[bool, int, float, int, int, int]:
        """The key by which this tenant's next entry competes with those of other tenants."""
        rank = entry.rank
        return not entry.goes_first, rank.tenant_priority, self.served, len(self.running), self.last_turn, rank.arrival

    def take_candidates(self, failures: Counter[Hashable]) -> Iterator[E]:
        """Removes and yields, in order, the waiting entries that could start, given each group's failures so far.

        A pass runs after every engine step, and a request may have a thousand jobs, so they are skipped all at once.
        """
        entries, self.waiting = self.waiting, []
        start = 0
        while start < len(entries):
            entry, end = entries[start], start + 1
            if entry.done:
                pass
            elif (group := entry.group) is not None and failures.get(group, 0) < LOOK_AHEAD:
                yield entry
            else:
                if end < len(entries) and entries[end].rank.arrival == entry.rank.arrival:
                    key = _prompt_of if group is None else _request_of
                    end = bisect_right(entries, key(entry), end, key=key)
                self.waiting += entries[start:end]
            start = end


class FairQueue(Generic[E]):
    """The entries that compete for one set of workers."""

    def __init__(self) -> None:
        self.tenants: dict[str, TenantQueue[E]] = {}
        self._turns = 0
        self._most_served = 0.0
        self._served_when_idle: dict[str, float] = {}

    def __iter__(self) -> Iterator[E]:
        waiting = chain.from_iterable([tenant.waiting for tenant in self.tenants.values()])
        return (entry for entry in waiting if not entry.done)

    def __bool__(self) -> bool:
        return any(tenant.waiting for tenant in self.tenants.values())

    def count(self) -> int:
        return sum(1 for _ in self)

    def add(self, entry: E) -> None:
        if (tenant := self.tenants.get(entry.tenant)) is None:
            # A tenant that was idle wins a tie only against the one that had the latest turn, so that tenants who send
            # one request at a time cannot starve one that has a backlog.
            served = self._served_when_idle.pop(entry.tenant, 0.0)
            tenant = self.tenants[entry.tenant] = TenantQueue(self._turns - 1, served)
        if not tenant.waiting:
            # A tenant of a worse priority may have waited for long, and its count must be nobody's credit.
            priority, waiting = entry.rank.tenant_priority, (each for each in self.tenants.values() if each.waiting)
            rivals = (each.served for each in waiting if each.waiting[0].rank.tenant_priority == priority)
            tenant.served = max(tenant.served, min(rivals, default=self._most_served))
        insort(tenant.waiting, entry, key=lambda queued: (not queued.goes_first, queued.rank))

    def charge(self, entry: E, tokens: int) -> None:
        """Counts tokens that an entry has had, while it is on a worker."""
        tenant = self.tenants[entry.tenant]
        tenant.served += tokens / entry.weight
        if tenant.served > self._most_served:
            self._most_served = tenant.served

    def began(self, entry: E) -> None:
        """Records that an attempt has begun, which uses up a turn of the entry's tenant."""
        self._turns += 1
        tenant = self.tenants[entry.tenant]
        tenant.running[entry], tenant.last_turn = None, self._turns

    def ended(self, entry: E) -> None:
        del self.tenants[entry.tenant].running[entry]

    def offer(self, try_start: Callable[[E], bool]) -> None:
        """Calls `try_start` on the waiting entries in order, and keeps those that do not start."""
        failures: Counter[Hashable] = Counter()
        heads = []
        for name, tenant in list(self.tenants.items()):
            if not (tenant.waiting or tenant.running):
                self._served_when_idle[name] = self.tenants.pop(name).served
            elif first := next(entries := tenant.take_candidates(failures), None):
                heads.append((tenant.turn_key(first), name, first, entries))
        heapify(heads)
        while heads:
            _, name, head, entries = heads[0]
            tenant = self.tenants[name]
            if not (head.done or try_start(head)):
                tenant.waiting.append(head)
                failures[head.group] += 1
            if following := next(entries, None):
                heapreplace(heads, (tenant.turn_key(following), name, following, entries))
            else:
                heappop(heads)

    def excess(self, max_requests: int) -> int:
        """Returns by how many the waiting requests exceed a limit. A request counts once, while its first job waits."""
        if sum(len(tenant.waiting) for tenant in self.tenants.values()) <= max_requests:
            return 0
        return max(0, sum(entry.rank.number == 0 for entry in self) - max_requests)

    def next_to_shed(self, newcomer: str | None = None) -> E | None:
        """Returns the request for a full queue to refuse: the last one of the tenant with the most entries waiting.

        `newcomer` is the tenant of a request that is about to be added. The result is None if that request is the one
        to refuse, or if no request may be refused.
        """
        counts = Counter(entry.tenant for entry in self)
        lasts = {entry.tenant: entry for entry in self if entry.rank.number == 0 and entry.can_be_shed}
        victim = max(lasts.values(), key=lambda last: (counts[last.tenant], last.rank), default=None)
        if victim and newcomer is not None and counts[victim.tenant] <= counts[newcomer] + 1:
            return None
        return victim
