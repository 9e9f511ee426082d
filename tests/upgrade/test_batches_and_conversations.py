"""Today's code opens the conversations, files and batches that were stored in format 1.

The files in format_1 never change. To make them, a router stored a conversation with a tool call in it, finished one
batch that had a bad line, and was killed in the middle of another. Its clock was 95 years ahead, so that nothing
expires. `state` has its databases as SQL dumps, and `replies.json` has what the client was told.
"""

import json
import time
from pathlib import Path

from tests.batches.client import finish
from tests.upgrade.frozen import restore_state

SAMPLE = Path(__file__).with_name("format_1")


def test_all_is_read_and_the_unfinished_batch_goes_on(new_cluster):
    restore_state(SAMPLE / "state", new_cluster.state_dir)
    cluster, told = new_cluster.with_workers("decode"), json.loads((SAMPLE / "replies.json").read_text())
    for path, text in told["read"].items():
        assert cluster.http.get(path).text == text
    batch, output, _ = finish(cluster.client, cluster.client.batches.retrieve(told["unfinished"]))
    assert (batch.status, [each["custom_id"] for each in output]) == ("completed", list(map(str, range(8))))
    earlier = [each for each in output if each["response"]["body"]["created"] > time.time()]
    assert 8 > len(earlier) >= told["completed"] > 0
    before = len(cluster.client.conversations.items.list(told["conversation"]).data)
    cluster.client.responses.create(conversation=told["conversation"], input="and?", max_output_tokens=2)
    assert len(cluster.client.conversations.items.list(told["conversation"]).data) == before + 2
