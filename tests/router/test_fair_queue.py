"""The order of the router's queue, without workers."""

from dataclasses import dataclass
from itertools import count, product

from baton.router.cluster.fair_queue import LOOK_AHEAD, FairQueue, Rank

ARRIVALS = count()


@dataclass(eq=False)
class Entry:
    name: str
    tenant: str
    rank: Rank
    weight: float = 1.0
    done: bool = False
    goes_first: bool = False
    can_be_shed: bool = True
    group: str | None = "all"


def add(queue, name, **fields):
    """The first letter of the name is the tenant."""
    queue.add(entry := Entry(name, name[0], Rank(0, 0, next(ARRIVALS), 0), **fields))
    return entry


def filled(*names):
    queue = FairQueue()
    for name in names:
        add(queue, name)
    return queue


def start_one(queue):
    started = []

    def try_start(entry):
        if started:
            return False
        queue.began(entry)
        started.append(entry)
        return True

    queue.offer(try_start)
    return started[0]


def run_one(queue):
    queue.ended(entry := start_one(queue))
    return entry.name


def test_tenants_alternate_at_a_worker_that_takes_one_entry_at_a_time():
    queue = filled("a1", "a2", "a3", "b1", "b2")
    assert [run_one(queue) for _ in range(5)] == ["a1", "b1", "a2", "b2", "a3"]


def test_the_tenant_with_the_fewest_running_goes_next():
    queue = filled("a1", "a2", "a3")
    assert [start_one(queue).name for _ in range(2)] == ["a1", "a2"]
    add(queue, "b1")
    add(queue, "b2")
    assert [start_one(queue).name for _ in range(3)] == ["b1", "b2", "a3"]


def test_tenants_that_send_one_request_at_a_time_do_not_starve_one_with_a_backlog():
    queue, order = filled("a", "a", "a", "b", "c"), []
    previous = "a"
    for _ in range(7):
        order.append(run_one(queue))
        if previous != "a":  # the queue has forgotten that tenant by now
            add(queue, previous)
        previous = order[-1]
    assert "".join(order) == "abcabca"


def test_a_recovered_entry_goes_first_and_a_cancelled_one_is_dropped():
    queue = filled("a1")
    add(queue, "a2", done=True)
    add(queue, "a3", goes_first=True)
    assert [run_one(queue) for _ in range(2)] == ["a3", "a1"]
    assert not queue


def test_the_last_request_that_may_be_refused_is_shed_from_the_longest_backlog():
    queue = filled("a1", "a2", "b1", "b2")
    add(queue, "a3", can_be_shed=False)
    assert queue.excess(3) == 2
    assert queue.next_to_shed().name == "a2"
    assert queue.next_to_shed(newcomer="c").name == "a2"
    assert queue.next_to_shed(newcomer="b") is None  # with the newcomer, b would have as many as a


def test_a_pass_skips_choices_that_wait_for_their_first_and_requests_of_a_full_group():
    looked_at = set()

    class Watched(Entry):
        def __getattribute__(self, name):
            if name == "group":
                looked_at.add(self)
            return super().__getattribute__(name)

    queue, offered = FairQueue(), []
    for request, number in product(range(10), range(1024)):
        rank = Rank(0, 0, request, number, choice=number % 128)
        queue.add(Watched("", "a", rank, group=None if rank.choice else "full"))
    queue.add(Entry("", "a", Rank(0, 0, 10, 0), group="other"))
    before = list(queue)
    queue.offer(lambda entry: offered.append(entry))
    assert offered == [*before[: LOOK_AHEAD * 128 : 128], before[-1]]
    assert len(looked_at) <= 2 * LOOK_AHEAD + 10
    assert list(queue) == before


def serve(queue, turns, tokens):
    """Runs one entry at a time, each of so many tokens by its tenant. Returns the tenants in order."""
    order = ""
    for _ in range(turns):
        queue.charge(entry := start_one(queue), tokens[entry.tenant])
        queue.ended(entry)
        order += entry.tenant
    return order


def test_tenants_get_equal_tokens_and_not_equal_requests():
    order = serve(filled(*"ab" * 100), 55, {"a": 1000, "b": 100})
    assert (order.count("a"), order.count("b")) == (5, 50)


def test_tokens_are_shared_by_weight():
    queue = filled(*"a" * 100)
    for _ in range(100):
        add(queue, "b", weight=3)
    assert serve(queue, 40, {"a": 30, "b": 30}).count("b") == 30


def test_a_tenant_saves_nothing_up_while_idle_and_owes_nothing_for_an_empty_queue():
    queue = filled(*"a" * 60)
    serve(queue, 50, {"a": 10})
    for _ in range(10):
        add(queue, "b")
    assert serve(queue, 20, {"a": 10, "b": 10})[:10].count("a") == 5
    add(queue, "a")
    serve(queue, 1, {"a": 10**6})
    for name in "ab" * 5:
        add(queue, name)
    assert serve(queue, 6, {"a": 10, "b": 10}).count("a") == 3


def test_going_idle_between_large_requests_does_not_clear_a_tenant_s_count():
    queue, order = filled(*"a" * 100), ""
    for _ in range(50):
        if not any(entry.tenant == "b" for entry in queue):
            queue.offer(lambda _: False)
            add(queue, "b")
        order += serve(queue, 1, {"a": 10, "b": 100})
    assert order.count("b") == 5


def test_a_starved_tenant_of_a_worse_priority_gives_a_newcomer_no_credit():
    queue = FairQueue()
    for tenant, priority in (("starved", 5), ("old", 0)):
        queue.add(entry := Entry(tenant, tenant, Rank(priority, 0, next(ARRIVALS), 0)))
    queue.charge(entry, 1000)
    queue.add(Entry("new", "new", Rank(0, 0, next(ARRIVALS), 0)))
    assert queue.tenants["new"].served == queue.tenants["old"].served == 1000
