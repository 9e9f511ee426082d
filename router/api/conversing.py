"""Serves one chat request, which may bring media or ask for them."""

from router.answer import Answer
from router.api import chat
from router.api.bodies import Json
from router.api.inference import Inference
from router.api.planning import Context
from router.api.rendering import Rendering
from router.api.spoken import Spoken
from router.errors import ApiError
from router.media.images import draw_in_chat
from router.media.narration import Narration
from router.media.perceiving import perceive
from router.state import Router


class Conversing(Inference[chat.ChatRequest]):
    def __init__(self, router: Router) -> None:
        super().__init__(router, chat.ChatRequest, chat.prepare)
        self._narration: Narration | None = None

    async def respond(self, request: chat.ChatRequest) -> None:
        fleet = self.router.fleet
        painters = [pool.name for pool in fleet.pools("image")]
        is_meant = request.model in painters or (painters and not request.model and not fleet.models())
        if is_meant or "image" in request.modalities:
            await draw_in_chat(self, request)
        else:
            await super().respond(request)

    async def prepared_context(self, request: chat.ChatRequest) -> Context:
        context = self.context(request)
        if "audio" in request.modalities:
            if request.choices > 1:
                raise ApiError(400, "Only one choice can be spoken; leave out n and best_of.", param="n")
            self._narration = Narration(self.router, request.audio_options, request.stream)
            await self._narration.check()
        elif request.audio:
            raise ApiError(400, 'audio needs modalities: ["text", "audio"].', param="audio")
        return await perceive(self.router, context, request.attachments, request.fit, request.hears_videos)

    async def whole(self, answer: Answer, rendering: Rendering) -> bytes:
        if self._narration:
            return await Spoken(self, answer, rendering, self._narration).whole()
        return await super().whole(answer, rendering)

    async def stream(self, answer: Answer, rendering: Rendering) -> list[Json]:
        if self._narration:
            return await Spoken(self, answer, rendering, self._narration).stream()
        return await super().stream(answer, rendering)
