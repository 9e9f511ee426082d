"""A worker's HTTP health check, for whatever restarts it."""

import asyncio
import json
from collections.abc import Callable
from contextlib import closing, suppress

from protocol.startup import StartupError
from protocol.workers import WorkerState

READ_SECONDS = 5.0
_PASSING: dict[bytes, tuple[WorkerState, ...]] = {b"/health": ("ready",), b"/live": ("ready", "draining")}


async def serve_health(host: str, port: int, state: Callable[[], WorkerState]) -> asyncio.Server:
    """It answers from the worker's own event loop, so a hung loop fails the check as well."""

    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(OSError, EOFError, IndexError, asyncio.LimitOverrunError):
            path = (await asyncio.wait_for(reader.readuntil(b"\r\n\r\n"), READ_SECONDS)).split()[1]
            status = "200 OK" if state() in _PASSING.get(path, ()) else "503 Service Unavailable"
            body = json.dumps({"state": state()})
            head = f"content-type: application/json\r\ncontent-length: {len(body)}\r\nconnection: close"
            writer.write(f"HTTP/1.1 {status if path in _PASSING else '404 Not Found'}\r\n{head}\r\n\r\n{body}".encode())

    try:
        return await asyncio.start_server(answer, host, port)
    except OSError as error:
        raise StartupError(f"cannot listen on port {port} ({error.strerror}); choose another --health-port") from None
