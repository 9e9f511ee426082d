"""Requests with media, as the tests send them."""

from contextlib import contextmanager

from tests.media.files import as_part


def chat_body(*parts, **fields):
    messages = [{"role": "user", "content": [as_part(each) for each in parts]}]
    return {"messages": messages, "max_tokens": 12, "temperature": 0, "return_token_ids": True} | fields


def post_chat(cluster, *parts, **fields):
    return cluster.http.post("/v1/chat/completions", json=chat_body(*parts, **fields))


def accepted(reply):
    assert reply.is_success, reply.text
    return reply.json()


def answer(cluster, *parts, **fields):
    """The prompt's length and the greedy tokens."""
    reply = accepted(post_chat(cluster, *parts, **fields))
    return reply["usage"]["prompt_tokens"], reply["choices"][0]["token_ids"]


def refusal(reply, status=400):
    """The field at fault and the message, as one text."""
    assert reply.status_code == status, reply.text[:500]
    error = reply.json()["error"]
    return f"{error['param']}: {error['message']}"


@contextmanager
def while_there(file):
    """For the files of tests.support.faults."""
    file.touch()
    try:
        yield
    finally:
        file.unlink()
