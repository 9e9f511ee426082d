"""A chat's answer with its speech."""

import asyncio
import secrets
import time

import msgspec

from baton.router.apis.openai.media.narration import SentenceSynthesizer
from baton.router.apis.openai.renderer import ChoicesRenderer, as_events
from baton.router.http.bodies import Json
from baton.router.http.handler import RequestHandler
from baton.router.serving.request_state import RequestState
from baton.router.text.pipeline import Delta
from baton.runtime.isolation.threads import on_tenant_thread
from baton.runtime.shutdown import while_running


class SpokenChatRenderer:
    def __init__(
        self,
        handler: RequestHandler,
        request_state: RequestState,
        renderer: ChoicesRenderer,
        narration: SentenceSynthesizer,
    ) -> None:
        self._exchange = handler
        self._request_state = request_state
        self._rendering = renderer
        self._narration = narration
        self._id = f"audio_{secrets.token_hex(12)}"

    def _audio(self, **fields: object) -> Json:
        return {"audio": {"id": self._id, **fields}}

    async def whole(self) -> bytes:
        said = Delta(0)

        async def write() -> None:
            async for deltas in self._request_state.deltas():
                for delta in deltas:
                    said.extend(delta)
                    self._narration.hear(delta.joined("text"), delta.finish_reason is not None)
            await asyncio.Future()

        speaking = asyncio.ensure_future(self._narration.whole())
        await while_running(speaking, write())

        def render() -> bytes:
            reply = self._rendering.whole([said], self._request_state)
            # Nothing is kept under its id, so it has expired at once.
            audio = self._audio(data=speaking.result(), transcript=said.joined("text"), expires_at=int(time.time()))
            reply["choices"][0]["message"] |= audio
            return msgspec.json.encode(reply)

        return await on_tenant_thread(render)

    async def stream(self) -> list[Json]:
        """Gives the chunks that end it. The one that finishes the choice waits for the last sound."""
        handler, request_state, renderer = self._exchange, self._request_state, self._rendering
        last: list[Json] = []

        async def write() -> None:
            async for deltas in request_state.deltas(handler.app_state.settings.stream_keep_alive):
                chunks = []
                for delta in deltas:
                    chunks += (own := renderer.chunks(delta, request_state))
                    if text := delta.joined("text"):
                        own[-1]["choices"][0]["delta"] |= self._audio(transcript=text)
                    self._narration.hear(text, delta.finish_reason is not None)
                if deltas and deltas[-1].finish_reason:
                    last.append(chunks.pop())
                await handler.send_part(as_events(chunks) if deltas else None)
            await asyncio.Future()

        async def speak() -> None:
            async for sound in self._narration.sounds():
                await handler.send_part(as_events([renderer.aside(self._audio(data=sound))]))

        await while_running(speak(), write())
        ending = last[0]["choices"][0]["delta"]
        ending["audio"] = ending.get("audio", {"id": self._id}) | {"expires_at": int(time.time())}
        return last
