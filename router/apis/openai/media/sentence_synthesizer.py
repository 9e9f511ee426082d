"""Cuts a growing text into sentences, and has a speak worker synthesize them one by one."""

import asyncio
import re
from collections.abc import AsyncIterator

from baton.protocol.media import MAX_TASK_BYTES, EncodeAudio, Synthesize, TaskInput, TaskResult
from baton.router.apis.openai.messages import AudioOptions
from baton.router.errors import ApiError
from baton.router.http.state import AppState

LONGEST_SENTENCE = 400
_NO_ABBREVIATION = r"(?<!\b[A-Z\d])(?<!\b(?:Mr|Ms|Dr|St|vs))(?<!\bMrs)(?<!\b[ei]\.[eg])"
_SENTENCE = re.compile(rf"""({_NO_ABBREVIATION}\.|[!?…])["')\]]*\s|[。！？\n]""")


class SentenceSynthesizer:
    def __init__(self, app_state: AppState, options: AudioOptions, is_streamed: bool) -> None:
        if not (pools := app_state.worker_registry.pools("speak")):
            raise ApiError(400, "This cluster has no speak worker; leave audio out of modalities.", param="modalities")
        if is_streamed and options.format != "pcm16":
            raise ApiError(400, "In a stream, audio.format must be pcm16.", param="audio.format")
        self._dispatcher = app_state.dispatcher
        self._pool = next((pool for pool in pools if pool.name == options.voice), pools[0])
        self._options = options
        self._unspoken = ""
        self._sentences: asyncio.Queue[str | None] = asyncio.Queue()
        self._loop = asyncio.get_running_loop()

    async def _run(self, work: TaskInput, is_promised: bool = True) -> TaskResult:
        return await self._dispatcher.run_task(
            self._pool.queue, self._pool.members, work, "audio", is_promised=is_promised
        )

    async def check(self) -> None:
        """Synthesizes an empty text, so that a wrong voice is refused before the answer begins."""
        await self._run(Synthesize("", self._options.voice, "pcm"), is_promised=False)

    def add(self, text: str, is_last: bool) -> None:
        """Adds text to be spoken. It may be called on a thread, where long lists of logprobs are rendered."""
        self._unspoken += text
        while (end := self._first_end(is_last)) > 0:
            sentence, self._unspoken = self._unspoken[:end], self._unspoken[end:]
            if any(map(str.isalnum, sentence)):
                self._loop.call_soon_threadsafe(self._sentences.put_nowait, sentence)
        if is_last:
            self._loop.call_soon_threadsafe(self._sentences.put_nowait, None)

    def _first_end(self, is_last: bool) -> int:
        if match := _SENTENCE.search(self._unspoken, 0, LONGEST_SENTENCE):
            return match.end()
        if len(self._unspoken) > LONGEST_SENTENCE:
            return self._unspoken.rfind(" ", 0, LONGEST_SENTENCE) + 1 or LONGEST_SENTENCE
        return len(self._unspoken) if is_last else 0

    async def sounds(self) -> AsyncIterator[bytes]:
        while sentence := await self._sentences.get():
            yield (await self._run(Synthesize(sentence, self._options.voice, "pcm"))).files[0].data

    async def whole(self) -> bytes:
        """Returns all the speech as one file."""
        pcm = bytearray()
        async for sound in self.sounds():
            pcm += sound
            if len(pcm) > MAX_TASK_BYTES * 0.9:
                raise ApiError(400, "The speech is over half an hour; stream it, or lower max_tokens.", param="audio")
        if (form := self._options.format) == "pcm16":
            return bytes(pcm)
        return (await self._run(EncodeAudio(bytes(pcm), form))).files[0].data
