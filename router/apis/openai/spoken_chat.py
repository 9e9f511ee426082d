"""Adds speech to a chat reply. Each sentence is synthesized while the next is being generated."""

import secrets
import time

import msgspec

from baton.router.apis.openai.chat import ChatRenderer
from baton.router.apis.openai.media.sentence_synthesizer import SentenceSynthesizer
from baton.router.apis.openai.renderer import as_events
from baton.router.errors import ApiError
from baton.router.http.stream import Renderer, Send
from baton.router.serving.request_state import RequestState
from baton.router.text.pipeline import Delta
from baton.router.validation import Json
from baton.runtime.isolation.threads import on_tenant_thread


class SpokenChatRenderer(Renderer):
    """The audio is not stored under its id, so its `expires_at` is always the present."""

    def __init__(self, chat: ChatRenderer, synthesizer: SentenceSynthesizer) -> None:
        self._chat = chat
        self._synthesizer = synthesizer
        self._id = f"audio_{secrets.token_hex(12)}"
        self._transcript: list[str] = []
        self._file = b""
        self._final_chunk: Json = {}
        """The chunk with the finish reason, which is held back until the last audio has been sent."""

    def _audio(self, **fields: object) -> Json:
        return {"audio": {"id": self._id, **fields}}

    async def side_task(self, send: Send | None) -> None:
        if send is None:
            self._file = await self._synthesizer.whole()
            return
        async for pcm in self._synthesizer.sounds():
            await send(as_events([self._chat.side_chunk(self._audio(data=pcm))]))

    def events(self, delta: Delta, state: RequestState) -> bytes:
        chunks, text = self._chat.chunks(delta, state), delta.joined("text")
        if text:
            chunks[-1]["choices"][0]["delta"] |= self._audio(transcript=text)
        if delta.finish_reason:
            self._final_chunk = chunks.pop()
        self._synthesizer.add(text, is_last=delta.finish_reason is not None)
        return as_events(chunks)

    async def last_events(self, state: RequestState) -> bytes:
        fields = self._final_chunk["choices"][0]["delta"]
        fields["audio"] = fields.get("audio", {"id": self._id}) | {"expires_at": int(time.time())}
        return as_events([self._final_chunk]) + await self._chat.last_events(state)

    async def error_events(self, error: ApiError) -> bytes:
        return await self._chat.error_events(error)

    def collect(self, delta: Delta) -> None:
        self._chat.collect(delta)
        self._transcript.append(text := delta.joined("text"))
        self._synthesizer.add(text, is_last=delta.finish_reason is not None)

    async def whole(self, state: RequestState) -> bytes:
        def render() -> bytes:
            reply = self._chat.body(state)
            audio = self._audio(data=self._file, transcript="".join(self._transcript), expires_at=int(time.time()))
            reply["choices"][0]["message"] |= audio
            return msgspec.json.encode(reply)

        return await on_tenant_thread(render)
