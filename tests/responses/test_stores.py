"""One set of tests, for SQLite and for a real Redis. Two objects stand for two routers."""

import asyncio
import sqlite3
from contextlib import closing

import pytest

from baton.launch.storage import Storage
from baton.metadata.settings import MetadataSettings
from baton.router.settings import AccessSettings, RouterMediaSettings
from baton.router.store.interface import FIRST_FENCE, Claim, Log, Record
from baton.router.store.settings import StoreSettings
from baton.runtime.startup import StartupError

A, B, C = Record("a", "me", "", b"\x00\xff"), Record("b", "me", "a", b"two"), Record("c", "", "b", b"three")


def storage(folder, url=None, lifetime=1000, keys=(), **limits):
    settings = StoreSettings(url, lifetime, **limits)
    return Storage(settings, RouterMediaSettings(), MetadataSettings(str(folder)), AccessSettings(keys))


@pytest.fixture(params=["sqlite", "redis"])
def run(request, tmp_path):
    url = request.getfixturevalue("redis").url if request.param == "redis" else None

    def run(scenario, lifetime=1000):
        async def main():
            stores = [storage(tmp_path, url, lifetime).responses() for _ in range(2)]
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
            storage(tmp_path, url).responses()
        assert "hush" not in str(error.value)
