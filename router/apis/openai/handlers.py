"""The handlers of /v1/completions and /v1/chat/completions."""

from baton.router.apis.openai import chat, completions
from baton.router.apis.openai.media.images import generate_in_chat
from baton.router.apis.openai.media.sentence_synthesizer import SentenceSynthesizer
from baton.router.apis.openai.spoken_chat import SpokenChatRenderer
from baton.router.errors import ApiError
from baton.router.http.bodies import off_loop_if
from baton.router.http.handler import RequestHandler
from baton.router.http.stream import send_reply


class CompletionHandler(RequestHandler):
    async def serve(self) -> None:
        request = await self.parse(completions.CompletionRequest)
        context = self.resolve(request)
        renderer = await off_loop_if(self.is_large or request.needs_compiling, completions.prepare, request, context)
        self.trace.response_id = renderer.id
        await send_reply(self, renderer.prepared, renderer, request.stream)


class ChatHandler(RequestHandler):
    """A chat request may bring media, and may ask for speech or for images."""

    async def serve(self) -> None:
        request = await self.parse(chat.ChatRequest)
        if not self.caller.is_batch and self._asks_for_images(request):
            await generate_in_chat(self, request)
            return
        context = self.resolve(request)
        synthesizer = await self._synthesizer_for(request)
        context = await self.app_state.core.mm_preprocess(context, request.mm_inputs, self.caller)
        renderer = await off_loop_if(self.is_large or request.needs_compiling, chat.prepare, request, context)
        self.trace.response_id = renderer.id
        spoken = SpokenChatRenderer(renderer, synthesizer) if synthesizer else None
        await send_reply(self, renderer.prepared, spoken or renderer, request.stream)

    def _asks_for_images(self, request: chat.ChatRequest) -> bool:
        worker_registry = self.app_state.worker_registry
        image_models = [pool.name for pool in worker_registry.pools("image")]
        if "image" in request.modalities or request.model in image_models:
            return True
        return bool(image_models) and not request.model and not worker_registry.models()

    async def _synthesizer_for(self, request: chat.ChatRequest) -> SentenceSynthesizer | None:
        if "audio" not in request.modalities:
            if request.audio:
                raise ApiError(400, 'audio needs modalities: ["text", "audio"].', param="audio")
            return None
        if request.choices > 1:
            raise ApiError(400, "Only one choice can be spoken; leave out n and best_of.", param="n")
        synthesizer = SentenceSynthesizer(self.app_state, request.audio_options, request.stream)
        self.caller.require_model(self.app_state.worker_registry.pools("speak")[0].name)
        await synthesizer.check()
        return synthesizer
