import asyncio

import msgspec

from baton.metadata.directory import DirectoryRegistry
from baton.protocol.workers import Fingerprint, WorkerInfo

WORKER = WorkerInfo(
    "a", "decode", "m", "host", 1, "tcp://127.0.0.1:1", Fingerprint("w", "d", "t", "k", "l", 16), 9, "k"
)


def test_only_a_worker_that_holds_its_file_is_listed(tmp_path):
    (tmp_path / "dead.json").write_bytes(msgspec.json.encode(WORKER))
    (tmp_path / "junk.json").write_text("{")

    async def main():
        registry, lists = DirectoryRegistry(tmp_path), asyncio.Queue()
        watching = asyncio.create_task(registry.watch(lists.put_nowait))
        assert await lists.get() == []
        listing = asyncio.create_task(registry.keep_listed(WORKER))
        assert await lists.get() == [WORKER]
        listing.cancel()
        assert await lists.get() == []
        watching.cancel()

    asyncio.run(main())
    assert [path.name for path in tmp_path.iterdir()] == ["junk.json"]
