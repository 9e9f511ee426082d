"""`baton chat`: a conversation in the terminal."""

import argparse
import json
import sys
from contextlib import suppress
from typing import Any

import httpx

from baton.cli.client import connect, error_message, first_model, printable
from baton.cli.settings import ChatSettings, ClientSettings
from baton.runtime.flags import read
from baton.runtime.startup import StartupError


class _Refused(Exception):
    """The server answered with an error, whose message this carries."""


def run(flags: argparse.Namespace) -> None:
    settings, interactive = read(ChatSettings, flags), sys.stdin.isatty()
    with connect(read(ClientSettings, flags), next(iter(settings.api_key), None)) as http:
        model = settings.model or first_model(http)
        options = {"model": model, "temperature": settings.temperature, "max_tokens": settings.max_tokens}
        opening = [{"role": "system", "content": settings.system}] if settings.system else []
        messages = opening
        if interactive:
            with suppress(ImportError):
                import readline  # noqa: F401 (importing it gives `input` line editing)
            print(f"Talking to {printable(model)}. /clear starts over, Ctrl-C stops an answer, Ctrl-D leaves.")
        while (line := _next_line(interactive)) is not None:
            if line == "/clear":
                messages = opening
            elif line:
                asked = [*messages, {"role": "user", "content": line}]
                try:
                    answer = _answer(http, {**options, "messages": asked, "stream": True})
                    messages = [*asked, {"role": "assistant", "content": answer}]
                except _Refused as error:
                    if not interactive:
                        raise StartupError(str(error)) from None
                    print(f"baton: {error}", file=sys.stderr)


def _next_line(interactive: bool) -> str | None:
    try:
        return input("\n> " if interactive else "").strip().encode(errors="replace").decode()
    except EOFError:
        return None


def _answer(http: httpx.Client, body: dict[str, Any]) -> str:
    """Prints the answer as it streams, and returns it. After Ctrl-C, it returns what has come so far."""
    answer = ""
    with suppress(KeyboardInterrupt), http.stream("POST", "/v1/chat/completions", json=body) as reply:
        if reply.status_code != 200:
            raise _Refused(error_message(reply))
        for line in reply.iter_lines():
            if line.startswith("data: {"):
                chunk = json.loads(line.removeprefix("data: "))
                if "error" in chunk:
                    raise _Refused(printable(chunk["error"]["message"]))
                text = "".join(choice["delta"].get("content") or "" for choice in chunk["choices"])
                answer += text
                print(printable(text), end="", flush=True)
    print()
    return answer
