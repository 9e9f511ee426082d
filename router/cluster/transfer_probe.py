"""Times the hand-off between two workers alone: an ordinary split job, for which nothing is computed."""

import asyncio
import secrets
import time
from typing import NamedTuple

from protocol.jobs import Job, Sampling, Token
from protocol.messages import Accepted, Busy, Decode, Event, Failed, Prefill
from router.cluster.link import Link
from router.errors import ApiError

PROBE_SECONDS = 120.0
MOST_TOKENS = 1 << 20


class Timed(NamedTuple):
    tokens: int
    bytes: int
    seconds: float


async def time_transfer(prefill: Link, decode: Link, tokens: int) -> Timed:
    if differences := prefill.info.differences(decode.info):
        raise ApiError(400, f"These workers are never paired, since they differ in {', '.join(differences)}.")
    if not (prefill.info.kv_block_bytes and decode.info.kv_block_bytes):
        raise ApiError(400, "These workers are simulated, or too old to be probed; choose others.")
    tokens = min(tokens, MOST_TOKENS, prefill.info.max_model_len, decode.info.max_model_len - 1)
    job = Job(secrets.token_hex(8), [0] * tokens, Sampling(0, 1), cache_salt=secrets.token_hex(8), is_probe=True)
    try:
        seconds = await asyncio.wait_for(_Probe(job, prefill, decode).seconds, PROBE_SECONDS)
    except TimeoutError:
        raise ApiError(503, f"The transfer took over {PROBE_SECONDS:g} s; send fewer tokens.") from None
    finally:
        prefill.cancel(job.id)
        decode.cancel(job.id)
    return Timed(tokens, -(-tokens // decode.info.fingerprint.block_size) * decode.info.kv_block_bytes, seconds)


class _Probe:
    def __init__(self, job: Job, prefill: Link, decode: Link) -> None:
        self.seconds: asyncio.Future[float] = asyncio.get_running_loop().create_future()
        self._job = job
        self._prefill = prefill
        self._began = 0.0
        for link in (prefill, decode):
            link.expect(job, self, 0)
        decode.offer(Decode(job, local_tokens=0))

    def on_event(self, link: Link, event: Event) -> None:
        match event:
            case Accepted(ticket=ticket) if ticket:
                self._began = time.perf_counter()
                self._prefill.offer(Prefill(self._job, ticket))
            case Token() if not self.seconds.done():
                self.seconds.set_result(time.perf_counter() - self._began)
            case Busy():
                self._fail(link, "has no room")
            case Failed():
                self._fail(link, f"dropped the probe: {event.reason}")

    def on_lost(self, link: Link) -> None:
        self._fail(link, "was lost")

    def _fail(self, link: Link, what_happened: str) -> None:
        if not self.seconds.done():
            self.seconds.set_exception(ApiError(503, f"Worker {link.info.id} {what_happened}; try again."))
