"""A chat's answer with its speech."""

import asyncio
import secrets
import time

import msgspec

from protocol.isolation.threads import on_tenant_thread
from protocol.shutdown import while_running
from router.answer import Answer
from router.api.bodies import Json
from router.api.exchange import Exchange
from router.api.rendering import Rendering, as_events
from router.media.narration import Narration
from router.text.pipeline import Delta


class Spoken:
    def __init__(self, exchange: Exchange, answer: Answer, rendering: Rendering, narration: Narration) -> None:
        self._exchange = exchange
        self._answer = answer
        self._rendering = rendering
        self._narration = narration
        self._id = f"audio_{secrets.token_hex(12)}"

    def _audio(self, **fields: object) -> Json:
        return {"audio": {"id": self._id, **fields}}

    async def whole(self) -> bytes:
        said = Delta(0)

        async def write() -> None:
            async for deltas in self._answer.deltas():
                for delta in deltas:
                    said.extend(delta)
                    self._narration.hear(delta.joined("text"), delta.finish_reason is not None)
            await asyncio.Future()

        speaking = asyncio.ensure_future(self._narration.whole())
        await while_running(speaking, write())

        def render() -> bytes:
            reply = self._rendering.whole([said], self._answer)
            # Nothing is kept under its id, so it has expired at once.
            audio = self._audio(data=speaking.result(), transcript=said.joined("text"), expires_at=int(time.time()))
            reply["choices"][0]["message"] |= audio
            return msgspec.json.encode(reply)

        return await on_tenant_thread(render)

    async def stream(self) -> list[Json]:
        """Gives the chunks that end it. The one that finishes the choice waits for the last sound."""
        exchange, answer, rendering = self._exchange, self._answer, self._rendering
        last: list[Json] = []

        async def write() -> None:
            async for deltas in answer.deltas(exchange.router.settings.stream_keep_alive):
                chunks = []
                for delta in deltas:
                    chunks += (own := rendering.chunks(delta, answer))
                    if text := delta.joined("text"):
                        own[-1]["choices"][0]["delta"] |= self._audio(transcript=text)
                    self._narration.hear(text, delta.finish_reason is not None)
                if deltas and deltas[-1].finish_reason:
                    last.append(chunks.pop())
                await exchange.send_part(as_events(chunks) if deltas else None)
            await asyncio.Future()

        async def speak() -> None:
            async for sound in self._narration.sounds():
                await exchange.send_part(as_events([rendering.aside(self._audio(data=sound))]))

        await while_running(speak(), write())
        ending = last[0]["choices"][0]["delta"]
        ending["audio"] = ending.get("audio", {"id": self._id}) | {"expires_at": int(time.time())}
        return last
