"""What n-gram speculative decoding gains on real text, against a server without it: `make bench-speculation`."""

import inspect
import statistics
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pydoc_data.topics import topics
from typing import Any

import httpx
from rich.console import Console
from rich.table import Table

from baton.benchmarks.figures.server import baton_serve

TOKENS = 96
_PROSE = [" ".join(topics[name].split())[:900] for name in ("objects", "exceptions", "naming", "import")]
_CODE = [inspect.getsource(each) for each in (textwrap.indent, statistics.median, statistics.mode, textwrap.shorten)]
TASKS = {
    "Editing code": [f"```python\n{code}```\nWrite this function again, with type hints." for code in _CODE],
    "Summing up a text": [f"{text}\n\nSum up the text above." for text in _PROSE],
    "Open questions": ["Why is the sky blue?", "Tell me a story.", "How do vaccines work?", "Plan a day in Rome."],
}


def ask(url: str, prompts: list[str], temperature: float, users: int) -> tuple[list[str], float]:
    """Returns the answers, and the tokens per second of a stream after its first token."""

    def one(prompt: str) -> Any:
        body = {"messages": [{"role": "user", "content": prompt}], "max_tokens": TOKENS, "seed": 0, "top_k": 40}
        reply = httpx.post(f"{url}/v1/chat/completions", json=body | {"temperature": temperature}, timeout=None)
        return reply.raise_for_status().json()

    with ThreadPoolExecutor(users) as pool:
        replies = list(pool.map(one, prompts))
    tokens = sum(reply["timings"]["predicted_n"] - 1 for reply in replies)
    seconds = sum(reply["timings"]["predicted_ms"] for reply in replies) / 1000
    return [reply["choices"][0]["message"]["content"] for reply in replies], tokens / seconds


def drafts(url: str) -> list[int]:
    """Returns the cluster's counts of draft tokens and of accepted draft tokens."""
    workers = httpx.get(f"{url}/cluster").json()["workers"]
    return [sum(worker[field] for worker in workers) for field in ("draft_tokens", "draft_tokens_accepted")]


def main(model: str) -> None:
    table = Table("Task", "Temperature", "Users", "Drafted", "Accepted", "Tokens/s", "Without", "Ratio", title=model)
    with baton_serve(model) as speculative, baton_serve(model, "--num-speculative-tokens", "0") as plain:
        for task, prompts in TASKS.items():
            for temperature, users in ((0, 1), (1, 1), (0, 4)):
                before = drafts(speculative.url)
                (ours, speed), (theirs, base) = (
                    ask(each.url, prompts, temperature, users) for each in (speculative, plain)
                )
                if ours != theirs:
                    raise SystemExit(f"speculation changed an answer in: {task}")
                drafted, accepted = (b - a for a, b in zip(before, drafts(speculative.url), strict=True))
                figures = str(drafted), f"{accepted / max(1, drafted):.0%}", f"{speed:.1f}", f"{base:.1f}"
                table.add_row(task, str(temperature), str(users), *figures, f"{speed / base:.2f}")
    Console(width=160).print(table)


if __name__ == "__main__":
    main(sys.argv[1])
