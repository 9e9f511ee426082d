"""Stored data belongs to a tenant, and what release 0.1.0 stored still belongs to the key that made it.

That release's routers wrote the data in release_0_1, with the keys `old-secret name=ann` and `plain-secret`. Each key
has one response and one video job. The data never changes.
"""

import json
import re
import sqlite3
from contextlib import closing
from pathlib import Path

import httpx
import pytest
from redis import Redis

from tests.responses.test_api import SHORT

RELEASED = Path(__file__).with_name("release_0_1")


def released_store(kind, request, folder):
    """Its URL, and the id of each key's response."""
    if kind == "redis":
        url, text = request.getfixturevalue("redis").url, (RELEASED / "redis.jsonl").read_text()
        with Redis.from_url(url) as client:
            for line in text.splitlines():
                client.execute_command(*json.loads(line))
    else:
        url, text = f"sqlite:{folder}/store.sqlite", (RELEASED / "store.sql").read_text()
        for dump in RELEASED.glob("*.sql"):
            with closing(sqlite3.connect(folder / f"{dump.stem}.sqlite")) as db:
                db.executescript(dump.read_text())
    return url, {key: id_ for id_, key in re.findall(r"(resp_\w+).*?(\w+-secret)", text)}


@pytest.mark.parametrize("kind", ["sqlite", "redis"])
def test_old_data_opens_with_its_key_and_new_data_outlives_the_secret(router_with, request, tmp_path, kind):
    def call(key, method, path, **options):
        return httpx.request(method, f"{router.url}/v1/{path}", headers={"authorization": f"Bearer {key}"}, **options)

    (keys := tmp_path / "keys").write_text("old-secret name=ann\nplain-secret\nstranger name=bob\n")
    store, ids = released_store(kind, request, tmp_path)
    router, chained = router_with(store=store, api_key_file=keys, media_store=tmp_path / "files").router, {}
    assert set(ids) == {"old-secret", "plain-secret"}
    for key, id_ in ids.items():
        assert call(key, "GET", f"responses/{id_}").json()["output_text"] == "one"
        assert call(key, "GET", f"responses/{id_}/input_items").json()["data"][0]["content"][0]["text"] == "count"
        chained[key] = call(key, "POST", "responses", json=SHORT | {"previous_response_id": id_}, timeout=60).json()
        (video,) = call(key, "GET", "videos").json()["data"]
        assert (video["prompt"], video["status"]) == (key, "completed")
        for path in (f"responses/{id_}", f"videos/{video['id']}"):
            statuses = [call(each, "GET", path).status_code for each in (key, "stranger")]
            statuses += [call(each, "DELETE", path).status_code for each in ("stranger", key, key)]
            assert statuses == [200, 404, 404, 200, 404]

    keys.write_text("new-secret name=ann\nstranger name=bob\n")
    path = f"responses/{chained['old-secret']['id']}"
    assert call("new-secret", "GET", path).json() == chained["old-secret"]
    assert [call(key, "GET", path).status_code for key in ("old-secret", "stranger")] == [401, 404]
    router.kill()
