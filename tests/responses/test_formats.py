"""What a release has stored must open in every later one. The dump was made with format 1, and never changes."""

import sqlite3
from contextlib import closing
from pathlib import Path

from tests.responses.checks import final_response, gist, read_events
from tests.responses.test_api import post

DUMP = Path(__file__).with_name("format_1.sql")


def test_format_1_is_read_continued_and_taken_over(new_cluster, tmp_path):
    with closing(sqlite3.connect(tmp_path / "old.sqlite")) as db:
        db.executescript(DUMP.read_text())
        first, second, unfinished = (id_ for (id_,) in db.execute("SELECT id FROM records ORDER BY expires"))
    new_cluster.add_router(store=f"sqlite:{tmp_path}/old.sqlite")
    cluster = new_cluster.with_workers("decode")
    assert gist(cluster.http.get(f"/v1/responses/{first}").json()) == ("completed", [("message", None, "one")])
    assert cluster.client.responses.input_items.list(second).data[0].content[0].text == "and?"
    said = zip(["user", "assistant"] * 3, ["count", "one", "and?", "two", "the fox"], strict=False)
    whole = post(cluster, input=[{"role": role, "content": text} for role, text in said]).json()
    assert gist(post(cluster, previous_response_id=second).json()) == gist(whole)
    with cluster.http.stream("GET", f"/v1/responses/{unfinished}?stream=true") as reply:
        assert final_response(list(read_events(reply)))["output_text"] == "0123456789" * 3


def test_a_damaged_record_harms_nothing_else(new_cluster, tmp_path):
    with closing(sqlite3.connect(tmp_path / "old.sqlite")) as db:
        db.executescript(DUMP.read_text().replace('"earlier_calls"', '"renamed"'))
    router = new_cluster.add_router(store=f"sqlite:{tmp_path}/old.sqlite")
    new_cluster.with_workers("decode")
    router.wait_for_log("A stored record is damaged")
    assert post(new_cluster).is_success
