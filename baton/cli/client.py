"""The HTTP client with which `baton chat`, `baton status` and `baton bench` talk to a router."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import httpx

from baton.cli.settings import ClientSettings
from baton.runtime.startup import StartupError, first_line

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_KEY_ADVICE = {
    "invalid_api_key": "the server needs a valid API key; give --api-key, or set BATON_API_KEY",
    "invalid_admin_key": "the server needs its admin key; give --admin-key, or set BATON_ADMIN_KEY",
}
"""The server's own messages name an HTTP header, which the user of a command does not write."""


@contextmanager
def connect(settings: ClientSettings, key: str | None) -> Iterator[httpx.Client]:
    """Opens a client for the length of the block, and turns connection errors into a `StartupError`."""
    url = settings.url.rstrip("/").removesuffix("/v1")
    headers = {b"authorization": b"Bearer " + "".join(key.split()).encode(errors="replace")} if key else {}
    try:
        with httpx.Client(
            base_url=url if "://" in url else f"http://{url}", headers=headers, timeout=httpx.Timeout(10, read=None)
        ) as http:
            yield http
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise StartupError(f"cannot reach {url} ({first_line(error)}); start `baton serve`, or give --url") from None


def first_model(http: httpx.Client) -> str:
    reply = http.get("/v1/models")
    if reply.status_code != 200:
        raise StartupError(error_message(reply))
    try:
        names = [card["id"] for card in reply.json()["data"] if "task" not in card]
        return str(names[0])
    except (ValueError, LookupError, TypeError):
        raise StartupError(
            f"{http.base_url} lists no model that generates text; wait for its workers, or check --url"
        ) from None


def cluster_of(http: httpx.Client) -> Any:
    reply = http.get("/cluster", timeout=5)
    with suppress(ValueError, TypeError):
        if reply.status_code == 200 and "workers" in reply.json():
            return reply.json()
    raise StartupError(error_message(reply))


def error_message(reply: httpx.Response) -> str:
    reply.read()
    try:
        error = reply.json()["error"]
        return _KEY_ADVICE.get(error.get("code")) or printable(error["message"])
    except (ValueError, KeyError, TypeError, AttributeError):
        return f"{reply.url} answered with status {reply.status_code}; check --url"


def printable(text: str) -> str:
    """Removes control characters, so that text from a server cannot send escape sequences to the terminal."""
    return _CONTROL_CHARACTERS.sub("", text)
