"""One run of traffic against a server, in a closed loop or an open one."""

import asyncio
import secrets
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise

import aiohttp
import uvloop
from msgspec import structs

from baton.benchmarks.load.client import Client, Message
from baton.benchmarks.results import Observation, Run, spread, summarise
from baton.benchmarks.traffic import Conversation, Piece, rate_of, text_of
from baton.protocol.settings import Targets
from baton.runtime.startup import StartupError

READER_TOKENS = 32, 1024
"""In and out. A reader asks again when its answer ends."""
_AFTERMATH_SECONDS = 0.5
"""Readers go on this long after the run, so that a gap which spans its end is seen."""

Finished = Callable[[Observation], object]


@dataclass(frozen=True)
class Driver:
    client: Client
    targets: Targets
    think_seconds: float = 0.0
    readers: int = 0

    def warm_up(self) -> None:
        """It also finds out at once what would fail every request."""

        async def one() -> None:
            async with self.client.session() as http:
                await self.client.ask(http, _question(READER_TOKENS[0]), 4, seen)

        seen = Observation(0.0)
        uvloop.run(one())
        if seen.error:
            raise StartupError(f"a first request failed ({seen.error}); check --url, --model, --api and --extra-body")

    def run(self, traffic: list[Conversation], users: int | None, finished: Finished = lambda _: None) -> Run:
        """Without `users`, each conversation starts at its own time, whatever has become of the others."""

        async def main() -> Run:
            async with self.client.session() as http:
                return await _Run(self, http, finished).measure(traffic, users)

        return uvloop.run(main())


class _Run:
    def __init__(self, driver: Driver, http: aiohttp.ClientSession, finished: Finished) -> None:
        self._driver = driver
        self._http = http
        self._finished = finished
        self._salt = secrets.token_hex(8)
        self._seen: list[Observation] = []

    async def measure(self, traffic: list[Conversation], users: int | None) -> Run:
        answers: list[list[Observation]] = [[] for _ in range(self._driver.readers)]
        readers = [asyncio.create_task(self._read_on(each)) for each in answers]
        try:
            while not all(each and (each[0].times or each[0].error) for each in answers):
                await asyncio.sleep(0.01)
            start = time.perf_counter()
            await (self._closed_loop(iter(traffic), users) if users else self._open_loop(traffic, start))
            end = time.perf_counter()
            await asyncio.sleep(_AFTERMATH_SECONDS if readers else 0)
        finally:
            for reader in readers:
                reader.cancel()
        run, read = summarise(self._seen, end - start, self._driver.targets), [a for each in answers for a in each]
        gaps = [b - a for seen in read for a, b in pairwise(seen.times) if b > start and a < end]
        for error in (f"a reader: {seen.error}" for seen in read if seen.error):
            run.errors[error] = run.errors.get(error, 0) + 1
        return structs.replace(run, rate=None if users else rate_of(traffic), users=users, reader_gap=spread(gaps))

    async def _closed_loop(self, traffic: Iterator[Conversation], users: int) -> None:
        async def user() -> None:
            for conversation in traffic:
                await self._converse(conversation, time.perf_counter())

        await asyncio.gather(*(user() for _ in range(users)))

    async def _open_loop(self, traffic: list[Conversation], start: float) -> None:
        async with asyncio.TaskGroup() as group:
            for conversation in traffic:
                await _sleep_until(start + conversation.at)
                group.create_task(self._converse(conversation, start + conversation.at))

    async def _converse(self, conversation: Conversation, due: float) -> None:
        """The turns after one that failed are not sent, and count as failed."""
        messages: list[Message] = []
        length, error = 0, None
        for pieces, output_tokens in conversation.turns:
            length += sum(piece.length for piece in pieces)
            self._seen.append(seen := Observation(due, input_tokens=length, error=error, asked_tokens=output_tokens))
            if not error:
                messages.append({"role": "user", "content": text_of(pieces, self._salt)})
                await _sleep_until(due)
                answer = await self._driver.client.ask(self._http, messages, output_tokens, seen)
                messages.append({"role": "assistant", "content": answer})
                length, due = length + seen.output_tokens, time.perf_counter() + self._driver.think_seconds
                error = seen.error and "an earlier turn failed"
            self._finished(seen)

    async def _read_on(self, answers: list[Observation]) -> None:
        while not (answers and answers[-1].error and not answers[-1].times):
            answers.append(Observation(time.perf_counter()))
            await self._driver.client.ask(self._http, _question(READER_TOKENS[0]), READER_TOKENS[1], answers[-1])


def _question(length: int) -> list[Message]:
    return [{"role": "user", "content": text_of([Piece("", length)], secrets.token_hex(8))}]


async def _sleep_until(moment: float) -> None:
    while (left := moment - time.perf_counter()) > 0:  # the loop's timers may fire a millisecond early
        await asyncio.sleep(left)
