"""What `baton serve` does about released memory where it shares an etcd with other workers."""

import asyncio

from msgspec import structs

from baton.launch.recorded_spec import RecordedSpec
from baton.launch.registry import open_registry
from baton.metadata.settings import MetadataSettings
from baton.protocol.model_spec import ModelSpec
from tests.metadata.test_directory import WORKER
from tests.support.processes import wait_for


def test_memory_stays_released_only_while_workers_of_an_earlier_run_are_alive(etcd):
    worker = structs.replace(WORKER, origin="w main")
    released = ModelSpec(worker.model, 1, released=("weights",), origins=(worker.origin,))

    async def main():
        registry = open_registry(MetadataSettings(etcd=(etcd.url,)))
        recorded = RecordedSpec(registry, worker.model)
        await registry.propose(released)
        listing = asyncio.create_task(registry.keep_listed(worker))
        await asyncio.to_thread(wait_for, lambda: etcd.entries("/baton/workers"), "the worker to be listed")
        await recorded.resume_memory(lease_seconds=0)
        assert await recorded.in_force() == released

        asyncio.get_running_loop().call_later(0.3, listing.cancel)
        await recorded.resume_memory(lease_seconds=30)
        assert await registry.propose(released) == structs.replace(released, number=2, released=())

    asyncio.run(main())
