"""The Files and Batch APIs."""

import asyncio
import codecs
import json
import socket

import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st

from baton.router.jobs.files import numbered_lines
from tests.batches.client import finish, line, numbered, submit, tokens_of, wait_for_lines
from tests.responses.conftest import router_with  # noqa: F401
from tests.support.cluster import MODEL, read_reply, request
from tests.support.processes import wait_for

ASK = [{"role": "user", "content": "the fox"}]
BODIES = {
    "/v1/completions": {"prompt": "the fox", "max_tokens": 9, "n": 2},
    "/v1/chat/completions": {"messages": ASK, "max_tokens": 9, "logprobs": True},
    "/v1/responses": {"input": ASK, "max_output_tokens": 9},
}


@pytest.mark.parametrize("endpoint", BODIES)
def test_a_line_gets_the_reply_that_a_client_would(split, endpoint):
    bodies = [BODIES[endpoint] | {"seed": seed} for seed in range(5)]
    batch, output, _ = finish(
        split.client, submit(split.client, [line(*e, endpoint) for e in enumerate(bodies)], endpoint)
    )
    assert (batch.status, batch.error_file_id, batch.errors, len(output)) == ("completed", None, None, 5)
    key = "output_text" if endpoint == "/v1/responses" else "choices"
    for each in output:
        assert (each["error"], each["response"]["status_code"]) == (None, 200)
        assert not each["response"]["body"].get("store")
        assert (
            each["response"]["body"][key] == split.http.post(endpoint, json=bodies[int(each["custom_id"])]).json()[key]
        )


def test_a_bad_line_is_reported_with_its_number_and_stops_no_other(split):
    good = request("the café", max_tokens=2)
    cases = [
        (line("first", good).encode(), None),
        (b'{"custom_id": "cut", "body": {', "invalid_json_line"),
        (b"[1, 2]", "invalid_request"),
        (b'{"body": {}}', "invalid_request"),
        (line("first", good).encode(), "duplicate_custom_id"),
        (line("url", good, "/v1/embeddings").encode(), "mismatched_endpoint"),
        (line("latin", good).replace("\\u00e9", "é").encode("latin-1"), "invalid_json"),
        (line("deep", good).replace('"the', "[" * 100_000).encode(), "invalid_json_line"),
        (line("model", good | {"model": "other"}).encode(), "model_not_found"),
        (line("long", good | {"max_tokens": 10**6}).encode(), "context_length_exceeded"),
        (line("stream", good | {"stream": True}).encode(), "unsupported_parameter"),
        (b'{"custom_id": "no body"}', "invalid_json"),
        (line("last\u2028", good).encode(), None),
    ]
    batch, output, errors = finish(split.client, submit(split.client, b"\n\n".join(text for text, _ in cases)))
    assert (batch.status, list(tokens_of(output))) == ("completed", ["first", "last\u2028"])
    expected = [(2 * place + 1, code) for place, (_, code) in enumerate(cases) if code]
    assert [(each["line"], (each["error"] or each["response"]["body"]["error"])["code"]) for each in errors] == expected
    assert [(each.line, each.code) for each in batch.errors.data] == expected


def test_files_as_people_save_them_give_the_same_results(split):
    lines = [
        json.dumps(json.loads(each) | {"custom_id": f"é {n}"}, ensure_ascii=False) for n, each in enumerate(numbered(3))
    ]
    forms = [
        "\n".join(lines).encode(),
        codecs.BOM_UTF8 + "\r\n".join(["", *lines, " \t", ""]).encode(),
        "\r".join(lines).encode(),
        b"".join(codecs.BOM_UTF8 + each.encode() + b"  \n\n" for each in lines),
    ]
    ended = [finish(split.client, batch) for batch in [submit(split.client, form) for form in forms]]
    assert [(len(output), errors) for _, output, errors in ended] == [(3, [])] * 4
    assert all(tokens_of(output) == tokens_of(ended[0][1]) for _, output, _ in ended)
    for data, cause in ((lines[0].encode("utf-16"), "UTF-16"), (b"\r\n \n", "empty"), (b"{}\n" * 50_001, "50,000")):
        with pytest.raises(openai.BadRequestError, match=cause):
            submit(split.client, data)


@given(st.lists(st.lists(st.sampled_from([b"a", b" ", b"\r", b"\n"]), min_size=1).map(b"".join)))
def test_lines_do_not_depend_on_where_a_file_is_cut(pieces):
    async def each():
        for piece in pieces:
            yield piece

    async def read():
        return [(number, text.strip()) async for number, text in numbered_lines(each())]

    lines = enumerate(b"".join(pieces).splitlines(), 1)
    assert asyncio.run(read()) == [(number, text.strip()) for number, text in lines if text.strip()]


def test_a_file_over_the_limit_is_refused_before_its_body_is_sent(split):
    with socket.create_connection((split.http.base_url.host, split.http.base_url.port)) as connection:
        head = f"host: x\r\ncontent-type: multipart/form-data; boundary=b\r\ncontent-length: {201 << 20}"
        connection.sendall(f"POST /v1/files HTTP/1.1\r\n{head}\r\n\r\n".encode())
        assert "200 MiB" in read_reply(connection)["error"]["message"]


def test_files_and_batches_are_listed_fetched_and_deleted_by_their_tenant_alone(router_with):  # noqa: F811
    cluster = router_with(api_key="sk-a,sk-b")
    own, other = (cluster.client.with_options(api_key=key) for key in ("sk-a", "sk-b"))
    data = b"x" * (5 << 19) + b"\ny"
    files = [own.files.create(file=(f"{name}.jsonl", data), purpose="batch") for name in ("a", "b\u00e9", "c")]
    assert (files[1].filename, files[1].bytes, own.files.content(files[1].id).content) == ("bé.jsonl", len(data), data)
    batches = [finish(own, submit(own, numbered(1)))[0] for _ in range(3)]
    assert list(own.batches.list(limit=2)) == batches[::-1]
    assert list(own.files.list(limit=2, order="asc"))[:3] == files
    assert [file.id for file in own.files.list(purpose="batch_output")] == [
        each.output_file_id for each in batches[::-1]
    ]
    assert list(other.files.list()) == list(other.batches.list()) == []
    for attempt in (
        lambda: other.files.retrieve(files[0].id),
        lambda: other.files.content(batches[0].output_file_id),
        lambda: other.files.delete(files[0].id),
        lambda: other.batches.retrieve(batches[0].id),
        lambda: other.batches.cancel(batches[0].id),
        lambda: other.batches.create(input_file_id=files[0].id, endpoint="/v1/completions", completion_window="24h"),
        lambda: own.files.delete(files[0].id).deleted and own.files.retrieve(files[0].id),
    ):
        with pytest.raises(openai.NotFoundError):
            attempt()
    with pytest.raises(openai.BadRequestError, match="purpose"):
        own.files.create(file=data, purpose="fine-tune")
    brief = own.files.create(file=data, purpose="batch", expires_after={"anchor": "created_at", "seconds": 1})
    wait_for(lambda: brief not in list(own.files.list()), "the file to expire")


def test_a_batch_that_is_cancelled_or_expires_keeps_its_results_and_accounts_for_the_rest(new_cluster):
    cluster = new_cluster.with_workers("decode", max_num_seqs=2)
    elsewhere = cluster.client.with_options(base_url=f"{cluster.add_router().url}/v1")
    (cluster.folder / "brake").touch()
    wait_for_lines(cluster.client, batch := submit(cluster.client, lines := numbered(500, max_tokens=2)))
    assert elsewhere.batches.cancel(batch.id).status == "cancelling"
    for status, each in (("cancelled", batch), ("expired", submit(cluster.client, lines, window="4s"))):
        ended, output, errors = finish(cluster.client, each)
        assert (ended.status, {error["error"]["code"] for error in errors}) == (status, {f"batch_{status}"})
        assert output
        assert cluster.client.batches.cancel(each.id) == ended


def test_a_full_store_fails_a_batch_and_keeps_what_was_saved(new_cluster):
    new_cluster.add_router(store_max_mib=1)
    cluster = new_cluster.with_workers("decode", max_num_seqs=16)
    (cluster.folder / "brake").touch()
    batch, _, _ = finish(cluster.client, submit(cluster.client, numbered(800, max_tokens=10, logprobs=20)))
    assert (batch.status, batch.errors.data[0].code) == ("failed", "store_full")
    assert 0 < batch.request_counts.completed < 800


@pytest.mark.parametrize("roles", [["decode"], ["prefill", "decode"]], ids="-".join)
@pytest.mark.parametrize("limit", [{"max_num_seqs": 4}, {"kv_cache_tokens": 1024}], ids=["seats", "blocks"])
def test_a_batch_yields_its_seats_and_blocks_and_its_answers_do_not_change(new_cluster, roles, limit):
    cluster, lines = new_cluster.with_workers(*roles, **limit), numbered(12, max_tokens=200)
    expected = {str(n): cluster.answer(f"fox {n}", max_tokens=200)["token_ids"] for n in (0, 3, 11)}
    (brake := cluster.folder / "brake").touch()  # No line could end within ten seconds.
    batch = submit(cluster.client, lines)
    wait_for(lambda: any(each["running"] >= 4 for each in cluster.listing()), "the batch to fill the worker")
    body = request([5] * 900, max_tokens=2) | {"model": MODEL}
    assert cluster.http.post("/v1/completions", json=body, timeout=9).is_success
    assert cluster.metric("baton_queued_jobs") == 0
    brake.unlink()
    assert tokens_of(finish(cluster.client, batch)[1]).items() >= expected.items()
    assert cluster.metric("baton_recoveries_total") == 0
    assert cluster.metric("baton_time_to_first_token_seconds_count") == 4
