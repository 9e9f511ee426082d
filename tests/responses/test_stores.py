"""One set of tests, for SQLite and for a real Redis. Two objects stand for two routers."""

import asyncio
import sqlite3
from contextlib import closing

import pytest

from baton.launch.storage import Storage
from baton.metadata.settings import MetadataSettings
from baton.router.settings import AccessSettings, RouterMediaSettings
from baton.router.store.interface import FIRST_FENCE, Claim, Log, Record
from baton.router.store.quota import StoreFull
from baton.router.store.settings import StoreSettings
from baton.runtime.startup import StartupError

A, B, C = Record("a", "me", "", b"\x00\xff"), Record("b", "me", "a", b"two"), Record("c", "", "b", b"three")


def storage(folder, url=None, lifetime=1000, keys=(), **limits):
    settings = StoreSettings(url, lifetime, **limits)
    return Storage(settings, RouterMediaSettings(), MetadataSettings(str(folder)), AccessSettings(keys))


@pytest.fixture(params=["sqlite", "redis"])
def run(request, tmp_path):
    url = request.getfixturevalue("redis").url if request.param == "redis" else None

    def run(scenario, lifetime=1000, kind="responses", **limits):
        async def main():
            stores = [getattr(storage(tmp_path, url, lifetime, **limits).stores(), kind) for _ in range(2)]
            try:
                await scenario(*stores)
            finally:
                await asyncio.gather(*(store.close() for store in stores))

        asyncio.run(main())

    return run


def test_a_chain_is_read_up_to_its_first_gap_and_outlives_its_writer(run):
    async def write(one, _):
        await one.check("me")
        for record in (A, B, C):
            await one.put(record)

    async def read(one, other):
        assert [await one.chain("c", 10), await one.chain("c", 2), await one.chain("x", 1)] == [[C, B, A], [C, B], []]
        assert await one.log("c", 0) == Log([], False)
        await other.delete("b")
        assert [await one.chain("c", 10), await one.chain("a", 10)] == [[C], [A]]

    run(write)
    run(read)


def test_a_claim_fences_the_old_owner_out(run):
    async def scenario(old, new):
        await old.put(A, b"work", b"0", lease=1000)
        assert await new.claim(None, 1000) is None
        for _ in range(2):  # as after a reply that was lost
            assert await old.append("a", FIRST_FENCE, 1, b"1", 0, None)
        claim = await new.claim(None, 1000)
        assert claim == Claim("a", FIRST_FENCE + 1, b"work")
        assert not await old.append("a", FIRST_FENCE, 2, b"stale", 1000, b"stale")
        assert not await old.renew("a", FIRST_FENCE, 1000)
        assert await old.log("a", 0) == Log([b"0", b"1"], True)
        assert await new.append("a", claim.fence, 2, b"2", 0, b"done")
        assert (await old.log("a", 1), await old.chain("a", 1)) == (
            Log([b"1", b"2"], False),
            [A._replace(data=b"done")],
        )
        assert [await old.claim(None, 1), await old.claim("a", 1), await new.renew("a", claim.fence, 1)] == [
            None,
            None,
            False,
        ]

    run(scenario)


def test_each_lapsed_lease_goes_to_one_of_many_and_a_named_one_is_taken_at_once(run):
    async def scenario(*stores):
        for number in range(20):
            await stores[0].put(A._replace(id=str(number)), b"work", b"0", lease=0)
        claims = await asyncio.gather(*(store.claim(None, 1000) for store in stores * 30))
        assert sorted(int(claim.id) for claim in claims if claim) == list(range(20))
        assert await stores[1].claim("7", 1000) == Claim("7", FIRST_FENCE + 2, b"work")
        await stores[0].delete("7")
        assert not await stores[1].append("7", FIRST_FENCE + 2, 1, b"1", 1000, None)
        assert await stores[1].log("7", 0) is None

    run(scenario)


def test_records_expire(run, tmp_path):
    async def scenario(one, _):
        await one.put(A, b"work", b"0", lease=0)
        while await one.chain("a", 1):
            await asyncio.sleep(0.02)
        assert [await one.log("a", 0), await one.claim(None, 1), await one.renew("a", FIRST_FENCE, 1)] == [
            None,
            None,
            False,
        ]
        await one.purge()

    run(scenario, lifetime=0.2)
    for path in tmp_path.glob("*.sqlite"):
        with closing(sqlite3.connect(path)) as db:
            assert [
                db.execute(f"SELECT count(*) FROM {name}").fetchone()[0] for name in ("records", "work", "log")
            ] == [0] * 3


def test_a_store_that_cannot_be_used_is_one_line_without_its_password(tmp_path):
    (tmp_path / "junk").write_text("not a database " * 100)
    with closing(sqlite3.connect(tmp_path / "newer")) as db:
        db.execute("PRAGMA user_version = 99")
    for url, message in [
        (f"sqlite:{tmp_path}/junk", "cannot open the store"),
        (f"sqlite://{tmp_path}/newer", "format 99, from a newer Baton"),
        ("postgres://:hush@host", "--store must be"),
        ("redis://:hush@host:port", "--store is not like"),
    ]:
        with pytest.raises(StartupError, match=message) as error:
            storage(tmp_path, url).stores()
        assert "hush" not in str(error.value)


def test_a_finished_record_is_edited_at_once_and_charged_for_what_it_holds(run):
    async def scenario(one, other):
        assert not await one.edit("a", [b"lost"])
        await one.put(A)
        await asyncio.gather(*(store.edit("a", [name * 2, name]) for store, name in ((one, b"x"), (other, b"y"))))
        assert (await one.log("a", 0)).entries in ([b"xx", b"x", b"yy", b"y"], [b"yy", b"y", b"xx", b"x"])
        for _ in range(3):  # If erasing or deleting gave back less than was charged, the store would stay full.
            assert await one.edit("a", [bytes(1 << 19), bytes(1 << 19)])
            with pytest.raises(StoreFull):
                await one.edit("a", [b"more"])
            length = len((await one.log("a", 0)).entries)
            assert await other.edit("a", erased=[length - 2, length - 1], data=b"new")
            assert await one.log("a", -2) == Log([b"", b""], False)
        assert await one.chain("a", 1) == [A._replace(data=b"new")]
        await one.edit("a", [bytes(1 << 20)])
        await one.delete("a")
        await one.put(A._replace(data=bytes((1 << 20) - 600)))
        await one.check("me")

    run(scenario, store_max_mib=1)


def test_a_shortened_life_gives_the_room_back(run):
    async def scenario(one, other):
        await one.put(A._replace(data=bytes(1 << 20)))
        with pytest.raises(StoreFull):
            await one.check("me")
        for seconds in (0.05, 1000):  # It is never made longer.
            await other.expire_within("a", seconds)
        await asyncio.sleep(0.1)
        await one.purge()
        await one.check("me")
        assert not await one.chain("a", 1)

    run(scenario, store_max_mib=1)


def test_records_are_listed_by_prefix_and_may_have_a_lifetime_and_a_grace_of_their_own(run):
    async def scenario(one, _):
        async def ids(after=None, descending=False, prefix="f"):
            return [record.id for record in await one.owned("me", after, 10, descending, prefix)]

        for id_ in ("b1", "f1", "f2", "f3", "f2"):
            await one.put(Record(id_, "me", "", id_.encode()), lifetime=0.001 if id_ == "f3" else None)
        await one.put(Record("p1", "me", "f1", bytes(1 << 19)))
        await asyncio.sleep(0.01)
        assert [await ids(), await ids("f1"), await ids("a"), await ids("g")] == [
            ["f1", "f2"],
            ["f2"],
            ["f1", "f2"],
            [],
        ]
        assert [await ids("z", True), await ids("f2", True), await ids(prefix="b")] == [["f2", "f1"], ["f1"], ["b1"]]
        with pytest.raises(StoreFull):
            await one.put(A)
        await one.put(A, grace=1.25)

    run(scenario, kind="batches", store_max_mib=1)
