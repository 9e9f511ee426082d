"""Holds a server at a full batch of streams, with a client that does nothing but count their chunks."""

import json
import random
import selectors
import socket
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from urllib.parse import urlsplit

_SILENCE_SECONDS = 120


def random_prompts(count: int, length: int, vocab_size: int) -> list[list[int]]:
    """Returns prompts of random token ids, which no prefix cache holds."""
    return [random.choices(range(2, vocab_size), k=length) for _ in range(count)]


def measure_full_batch(
    url: str, prompts: list[list[int]], fields: dict[str, Any], window: range, read_meters: Callable[[], list[float]]
) -> list[float]:
    """Returns how much each meter rises in one decode step, while the streams' mean length is within the window.

    Every stream must have begun before the window does, and `max_tokens` must be such that none ends within it.
    """
    address, chunks = urlsplit(url), [0] * len(prompts)
    readings: list[tuple[int, list[float]]] = []
    with ExitStack() as stack:
        selector = stack.enter_context(selectors.DefaultSelector())
        for number, prompt in enumerate(prompts):
            body = json.dumps({"prompt": prompt, "stream": True, "ignore_eos": True} | fields).encode()
            connection = stack.enter_context(socket.create_connection((address.hostname, address.port)))
            head = b"POST /v1/completions HTTP/1.1\r\nhost: baton\r\ncontent-length: %d\r\n\r\n" % len(body)
            connection.sendall(head + body)
            selector.register(connection, selectors.EVENT_READ, (number, connection))
        for mean_length in (window.start, window.stop):
            while sum(chunks) < mean_length * len(prompts):
                if not (ready := selector.select(_SILENCE_SECONDS)):
                    raise RuntimeError(f"no stream has had a token for {_SILENCE_SECONDS} s")
                for key, _ in ready:
                    number, connection = key.data
                    data = connection.recv(1 << 16)
                    if not data or b'{"error"' in data or b"[DONE]" in data:
                        raise RuntimeError(f"a stream ended before the measurement did: {data[-300:]!r}")
                    chunks[number] += data.count(b"data: ")
            if not all(chunks):
                raise RuntimeError(f"{chunks.count(0)} streams had not begun when the measurement did")
            readings.append((sum(chunks), read_meters()))
    (first_count, before), (last_count, after) = readings
    steps = (last_count - first_count) / len(prompts)
    return [(end - start) / steps for start, end in zip(before, after, strict=True)]
