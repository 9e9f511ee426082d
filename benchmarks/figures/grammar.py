"""How much structured output with a JSON schema slows decode, in one run on one server: `make bench-grammar`."""

import statistics
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import httpx
from rich.console import Console
from rich.table import Table

from baton.benchmarks.figures.server import baton_serve

ROUNDS, TOKENS = 9, 128
_PERSON = {
    "name": {"type": "string"},
    "born": {"type": "integer"},
    "field": {"enum": ["physics", "mathematics", "biology"]},
    "known_for": {"type": "array", "items": {"type": "string"}, "maxItems": 3},
}
SCHEMA = {
    "type": "array",
    "minItems": 50,  # so that every answer runs to its limit
    "items": {"type": "object", "properties": _PERSON, "required": list(_PERSON), "additionalProperties": False},
}


def decode_speed(url: str, users: int, seed: int, fields: dict[str, Any]) -> float:
    """Returns the mean tokens per second of a stream, after its first token."""

    def one(user: int) -> float:
        body: dict[str, Any] = {
            "messages": [{"role": "user", "content": "List famous scientists as JSON."}],
            "max_tokens": TOKENS,
        }
        body |= {"seed": seed * users + user, "top_k": 40, "ignore_eos": True, **fields}
        reply = httpx.post(f"{url}/v1/chat/completions", json=body, timeout=None).raise_for_status().json()
        assert reply["usage"]["completion_tokens"] == TOKENS
        return float(reply["timings"]["predicted_per_second"])

    with ThreadPoolExecutor(users) as pool:
        return statistics.fmean(pool.map(one, range(users)))


def main(model: str) -> None:
    with_schema = {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}}
    table = Table("Users", "Free, tokens/s", "With a schema", "Slower by", title=f"{model}, medians of {ROUNDS} pairs")
    with baton_serve(model) as server:
        for users in (1, 16):
            pairs = [
                [decode_speed(server.url, users, n, fields) for fields in ({}, with_schema)] for n in range(ROUNDS)
            ]
            speeds = (f"{statistics.median(side):.1f}" for side in zip(*pairs, strict=True))
            table.add_row(
                str(users), *speeds, f"{statistics.median(1 - constrained / free for free, constrained in pairs):.1%}"
            )
    Console().print(table)


if __name__ == "__main__":
    main(sys.argv[1])
