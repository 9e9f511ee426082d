"""Serves one chat request, which may bring media or ask for them."""

from baton.router.apis.openai import chat
from baton.router.apis.openai.completion_handler import CompletionHandler
from baton.router.apis.openai.media.images import generate_in_chat
from baton.router.apis.openai.media.narration import SentenceSynthesizer
from baton.router.apis.openai.renderer import ChoicesRenderer
from baton.router.apis.openai.spoken_chat import SpokenChatRenderer
from baton.router.errors import ApiError
from baton.router.http.bodies import Json
from baton.router.http.state import AppState
from baton.router.serving.mm_preprocess import mm_preprocess
from baton.router.serving.preparation import ModelContext
from baton.router.serving.request_state import RequestState


class ChatHandler(CompletionHandler[chat.ChatRequest]):
    def __init__(self, app_state: AppState) -> None:
        super().__init__(app_state, chat.ChatRequest, chat.prepare)
        self._narration: SentenceSynthesizer | None = None

    async def respond(self, request: chat.ChatRequest) -> None:
        worker_registry = self.app_state.worker_registry
        painters = [pool.name for pool in worker_registry.pools("image")]
        is_meant = request.model in painters or (painters and not request.model and not worker_registry.models())
        if is_meant or "image" in request.modalities:
            await generate_in_chat(self, request)
        else:
            await super().respond(request)

    async def prepared_context(self, request: chat.ChatRequest) -> ModelContext:
        context = self.context(request)
        if "audio" in request.modalities:
            if request.choices > 1:
                raise ApiError(400, "Only one choice can be spoken; leave out n and best_of.", param="n")
            self._narration = SentenceSynthesizer(self.app_state, request.audio_options, request.stream)
            await self._narration.check()
        elif request.audio:
            raise ApiError(400, 'audio needs modalities: ["text", "audio"].', param="audio")
        return await mm_preprocess(
            self.app_state, context, request.attachments, request.fit, request.transcribes_videos
        )

    async def whole(self, request_state: RequestState, renderer: ChoicesRenderer) -> bytes:
        if self._narration:
            return await SpokenChatRenderer(self, request_state, renderer, self._narration).whole()
        return await super().whole(request_state, renderer)

    async def stream(self, request_state: RequestState, renderer: ChoicesRenderer) -> list[Json]:
        if self._narration:
            return await SpokenChatRenderer(self, request_state, renderer, self._narration).stream()
        return await super().stream(request_state, renderer)
