"""The little HTTP that a worker or a planner speaks: health checks and metrics."""

import asyncio
import json
from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from http import HTTPStatus

from prometheus_client import CollectorRegistry, Metric, generate_latest
from prometheus_client.registry import Collector

from baton.runtime.startup import StartupError

METRICS_PATHS = ("/metrics", "/prometheus/metrics")
METRICS_TYPE = "text/plain; version=0.0.4; charset=utf-8"
READ_SECONDS = 5.0


class LiveCollector(Collector):
    """Metrics that are worked out whenever they are read."""

    def __init__(self, collect: Callable[[], Iterable[Metric]]) -> None:
        self._collect = collect

    def collect(self) -> Iterable[Metric]:
        return self._collect()


async def serve_probes(
    host: str, port: int, state: Callable[[], str], passing: dict[str, tuple[str, ...]], metrics: CollectorRegistry
) -> asyncio.Server:
    """`passing` gives the states in which each path is 200. The caller's own loop answers, so a hung one fails too."""

    def reply(path: str) -> tuple[HTTPStatus, str, bytes]:
        if path in METRICS_PATHS:
            return HTTPStatus.OK, METRICS_TYPE, generate_latest(metrics)
        status = HTTPStatus.OK if state() in passing.get(path, ()) else HTTPStatus.SERVICE_UNAVAILABLE
        body = json.dumps({"state": state()}).encode()
        return status if path in passing else HTTPStatus.NOT_FOUND, "application/json", body

    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(OSError, EOFError, IndexError, asyncio.LimitOverrunError):
            target = (await asyncio.wait_for(reader.readuntil(b"\r\n\r\n"), READ_SECONDS)).split()[1]
            status, kind, body = reply(target.decode("latin-1").partition("?")[0])
            head = f"content-type: {kind}\r\ncontent-length: {len(body)}\r\nconnection: close"
            writer.write(f"HTTP/1.1 {status.value} {status.phrase}\r\n{head}\r\n\r\n".encode() + body)

    try:
        return await asyncio.start_server(answer, host, port)
    except OSError as error:
        raise StartupError(f"cannot listen on port {port} ({error.strerror}); choose another --health-port") from None
