"""The threads and sandboxes that run work whose cost a client chooses."""

import asyncio
import sys
import time

import pytest

from baton.runtime.isolation.sandbox import Crashed, ForkServer
from baton.runtime.isolation.threads import THREADS_PER_TENANT, on_tenant_thread


def test_a_tenants_requests_that_have_begun_finish_before_more_begin():
    begun, most = set(), 0

    async def request(number):
        nonlocal most
        await on_tenant_thread(begun.add, number)
        most = max(most, len(begun))
        await on_tenant_thread(begun.remove, number)

    async def main():
        await asyncio.gather(*map(request, range(10 * THREADS_PER_TENANT)))

    asyncio.run(main())
    assert 0 < most <= THREADS_PER_TENANT


def test_cancelled_work_gives_its_thread_back():
    async def main():
        tasks = [asyncio.create_task(on_tenant_thread(time.sleep, 0.01)) for _ in range(4 * THREADS_PER_TENANT)]
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        waiting = asyncio.create_task(on_tenant_thread(str, "done"))
        await asyncio.sleep(0)
        for task in tasks:
            task.cancel()
        return await asyncio.wait_for(waiting, 10)

    assert asyncio.run(main()) == "done"


class Hoarder:
    def __init__(self, _setup):
        self._held = b""

    def hold(self, mebibytes):
        self._held = b"x" * (mebibytes << 20)

    def held(self):
        return len(self._held) >> 20


@pytest.mark.skipif(sys.platform != "linux", reason="memory is limited only on Linux")
def test_the_largest_sandbox_is_killed_once_all_together_hold_too_much():
    server = ForkServer(f"{__name__}:Hoarder", None, bytes_each=400 << 20, bytes_in_all=150 << 20)
    large, small = server.fork(), server.fork()

    def call(sandbox, *arguments):
        sandbox.channels[0].send(*arguments)
        return sandbox.channels[0].receive(30)

    call(large, "hold", 120)
    time.sleep(0.5)  # the fork server weighs them twice in this time
    assert call(large, "held") == 120
    call(small, "hold", 60)
    with pytest.raises(Crashed):
        large.channels[0].receive(30)
    assert call(small, "held") == 60
