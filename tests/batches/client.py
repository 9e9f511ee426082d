"""Runs batches through OpenAI's client."""

import json

from openai.types import Batch

from tests.support.cluster import MODEL, request
from tests.support.processes import wait_for

ENDED = ("completed", "failed", "expired", "cancelled")


def line(custom_id, body, url="/v1/completions"):
    return json.dumps({"custom_id": str(custom_id), "method": "POST", "url": url, "body": {"model": MODEL} | body})


def numbered(count, **fields):
    return [line(number, request(f"fox {number}", **fields)) for number in range(count)]


def submit(client, lines, endpoint="/v1/completions", window="24h"):
    data = lines if isinstance(lines, bytes) else "\n".join(lines).encode()
    file = client.files.create(file=("in.jsonl", data), purpose="batch")
    return client.batches.create(input_file_id=file.id, endpoint=endpoint, completion_window=window)


def wait_for_lines(client, batch, count=1):
    wait_for(lambda: client.batches.retrieve(batch.id).request_counts.completed >= count, "some lines to be saved")


def finish(client, batch, seconds=90):
    """Returns the ended batch, and the lines of its two files, once they are known to agree with its counts."""
    batch = wait_for(lambda: (now := client.batches.retrieve(batch.id)).status in ENDED and now, "the batch", seconds)
    Batch.model_validate(batch.to_dict())
    files = (client.files.content(id_).text if id_ else "" for id_ in (batch.output_file_id, batch.error_file_id))
    output, errors = (sorted(map(json.loads, text.splitlines()), key=lambda each: each["line"]) for text in files)
    counts = batch.request_counts
    assert (counts.completed, counts.failed) == (len(output), len(errors))
    assert len({each["line"] for each in (*output, *errors)}) == len(output) + len(errors)
    assert batch.status == "failed" or counts.total == len(output) + len(errors)
    return batch, output, errors


def tokens_of(output):
    return {each["custom_id"]: each["response"]["body"]["choices"][0]["token_ids"] for each in output}
