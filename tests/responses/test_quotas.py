"""The stores' limits, in SQLite, in a real Redis and among the media files."""

import asyncio
from contextlib import suppress

import pytest
from redis import Redis

from baton.router.store.interface import FIRST_FENCE, Record
from baton.router.store.quota import StoreFull
from baton.router.tenancy import Caller
from baton.runtime.isolation.tenants import TENANT
from tests.responses.test_stores import storage
from tests.responses.test_tenants import released_store

BLOCK = bytes(64 << 10)
KEYS = ("ann", "bob")


@pytest.fixture(params=["sqlite", "redis"])
def url(request):
    return request.getfixturevalue("redis").url if request.param == "redis" else None


def run(store, scenario):
    async def main():
        try:
            await scenario(store)
        finally:
            await store.close()

    asyncio.run(main())


async def fill(store, owner):
    """How many blocks the owner could store, and the code of the refusal."""
    for number in range(1000):
        try:
            await store.put(Record(f"{owner}{number}", owner, "", BLOCK))
        except StoreFull as error:
            return number, error.code
    raise AssertionError("the store has no limit")


def test_each_tenant_has_a_quarter_and_deleting_makes_room(url, tmp_path):
    async def scenario(store):
        assert [await fill(store, owner) for owner in "abc"] == [(4, "store_share_used")] * 3
        assert [await fill(store, owner) for owner in "de"] == [(4, "store_full"), (0, "store_full")]
        await store.delete("a0")
        await store.check("a")
        with pytest.raises(StoreFull):
            await store.check("b")

    run(storage(tmp_path, url, keys=KEYS, store_max_mib=1).stores().responses, scenario)


def test_the_only_tenant_has_all_and_finished_work_and_expired_records_are_not_charged(url, tmp_path):
    async def expire(store):
        await store.put(Record("brief", "", "", BLOCK * 3), BLOCK, BLOCK)
        while await store.chain("brief", 1):
            await asyncio.sleep(0.02)
        await store.purge()

    async def scenario(store):
        await store.put(Record("job", "", "", BLOCK * 2), BLOCK * 3, BLOCK, lease=1000)
        assert await store.append("job", FIRST_FENCE, 1, BLOCK, 1000, BLOCK)
        assert await fill(store, "") == (16 - 3, "store_full")

    run(storage(tmp_path, url, 0.1).stores().responses, expire)
    run(storage(tmp_path, url, store_max_mib=1).stores().responses, scenario)


def test_a_running_response_is_stopped_while_there_is_room_for_its_end(url, tmp_path):
    async def scenario(store):
        await store.put(Record("job", "a", "", b""), b"work", b"0", lease=1000)
        with pytest.raises(StoreFull):
            await store.append("job", FIRST_FENCE, 1, BLOCK, 1000, None)
        assert await store.append("job", FIRST_FENCE, 2, BLOCK * 4, 1000, BLOCK)
        assert (await store.log("job", 1)).entries == [BLOCK, BLOCK * 4]
        assert await fill(store, "b") == (4, "store_share_used")

    run(storage(tmp_path, url, keys=KEYS, store_max_mib=1).stores().responses, scenario)


def test_video_jobs_have_a_limit_of_their_own(url, tmp_path):
    async def scenario(store):
        assert await fill(store, "a") == (1, "store_share_used")

    run(storage(tmp_path, url, keys=KEYS, store_max_mib=1).stores().videos, scenario)


@pytest.mark.parametrize("kind", ["sqlite", "redis"])
def test_what_the_release_stored_is_counted(request, tmp_path, kind):
    async def scenario(store):
        await store.purge()
        with pytest.raises(StoreFull):
            await store.check(owner := Caller.of("plain-secret").tenant)
        await store.delete(ids["plain-secret"])
        await store.check(owner)

    url, ids = released_store(kind, request, tmp_path)
    run(storage(tmp_path, url, store_max_mib=1, store_tenant_share=0.001).stores().responses, scenario)


def test_by_default_redis_is_left_half_of_its_memory_and_deletes_work_with_none(redis, tmp_path):
    async def scenario(store):
        assert await fill(store, "a") == (64, "store_full")
        client.config_set("maxmemory", 1)
        with pytest.raises(StoreFull):
            await store.check("b")
        await store.delete("a0")
        assert [len(await store.chain(id_, 1)) for id_ in ("a0", "a1")] == [0, 1]

    with Redis.from_url(redis.url) as client:
        client.config_set("maxmemory", 8 << 20)
        run(storage(tmp_path, redis.url).stores().responses, scenario)


def test_media_files_are_charged_to_their_tenant_by_every_router(tmp_path):
    async def put_all(files, tenant):
        TENANT.set(tenant)
        names = []
        with suppress(StoreFull):
            while len(names) < 100:
                await files.check()
                names.append(await files.put(BLOCK, "mp4"))
        return names

    async def main():
        one, other = (storage(tmp_path, keys=KEYS, media_store_max_mib=1).files() for _ in range(2))
        names = await put_all(one, "a")
        assert [len(names), len(await put_all(other, "a")), len(await put_all(other, "b"))] == [4, 0, 4]
        await one.delete(names[:2])
        assert len(await put_all(one, "a")) == 2

    asyncio.run(main())
