"""The HTTP server on a --health-port."""

import asyncio
import socket

import httpx
import pytest
from prometheus_client import CollectorRegistry, Gauge

from baton.runtime.probes import METRICS_PATHS, METRICS_TYPE, serve_probes
from baton.runtime.startup import StartupError
from tests.support.processes import free_ports


def test_probes_answer_from_the_callers_loop_and_log_nothing(caplog):
    (port,) = free_ports(1)
    url, metrics = f"http://127.0.0.1:{port}", CollectorRegistry()
    Gauge("answer", "A constant", registry=metrics).set(42)

    def probes():
        return serve_probes("127.0.0.1", port, lambda: "draining", {"/health": (), "/live": ("draining",)}, metrics)

    async def main():
        async with probes(), httpx.AsyncClient(base_url=url) as http:
            for path, status in (("/live?verbose", 200), ("/health", 503), ("/other", 404)):
                reply = await http.get(path)
                assert (reply.status_code, reply.json()) == (status, {"state": "draining"})
            for path in METRICS_PATHS:
                reply = await http.get(path)
                assert (reply.headers["content-type"], "answer 42" in reply.text) == (METRICS_TYPE, True)
            with pytest.raises(httpx.ReadTimeout):
                httpx.get(f"{url}/live", timeout=0.1)  # this call blocks the loop
            with pytest.raises(StartupError, match="choose another --health-port"):
                async with probes():
                    pass
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.1", port))

    caplog.set_level("INFO")
    asyncio.run(main())
    assert not [record for record in caplog.records if record.name.startswith("aiohttp")]
