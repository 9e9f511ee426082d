"""POST /v1/completions"""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field, SkipValidation

from router.api.rendering import Json, Rendering
from router.api.sampling import MAX_ALTERNATIVES, GenerationRequest, encode, plan
from router.cluster.fleet import ServedModel
from router.errors import ApiError
from router.text.model_text import ModelText
from router.text.pipeline import Delta

MAX_CHOICES = 1024


def _prompts(prompt: Any) -> list[str | list[int]]:
    def is_one(item: Any) -> bool:
        return isinstance(item, str) or (isinstance(item, list) and all(type(token) is int for token in item))

    if is_one(prompt):
        return [prompt]
    if isinstance(prompt, list) and all(map(is_one, prompt)):
        return prompt
    raise ValueError("give a string, a list of token ids, or a list of either")


def _count(logprobs: Any) -> Any:
    return None if logprobs is False else logprobs


class CompletionRequest(GenerationRequest):
    prompt: Annotated[SkipValidation[list[str | list[int]]], BeforeValidator(_prompts)]
    add_special_tokens: bool = True
    logprobs: Annotated[Annotated[int, Field(ge=0, le=MAX_ALTERNATIVES)] | None, BeforeValidator(_count)] = None


class Completion(Rendering):
    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"

    def content(self, delta: Delta, streamed: bool) -> Json:
        return {"text": delta.text}

    def logprobs(self, delta: Delta) -> Json:
        names = [self._name(sample.token_id) for sample in delta.samples]
        return {
            "tokens": names,
            "token_logprobs": [sample.logprob for sample in delta.samples],
            "top_logprobs": [
                {self._name(id_): logprob for id_, logprob in (*sample.alternatives, (sample.token_id, sample.logprob))}
                for sample in delta.samples
            ],
            "text_offset": delta.offsets,
        }

    def _name(self, token_id: int) -> str:
        """Names are keys here, so parts of characters are spelled out as OpenAI does, to keep them apart."""
        piece = self.plan.text.piece(token_id)
        try:
            return piece.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)


def prepare(request: CompletionRequest, model: ServedModel, text: ModelText) -> Rendering:
    if len(request.prompt) * request.n > MAX_CHOICES:
        raise ApiError(400, f"Prompts times n must be at most {MAX_CHOICES}.", param="prompt")
    prompts = [
        encode(model, text, prompt, "prompt", request.add_special_tokens) if isinstance(prompt, str) else prompt
        for prompt in request.prompt
    ]
    options: Json = {"default_max_tokens": 16, "logprobs": request.logprobs, "continues_prompt": True}
    return Completion(request, plan(request, model, text, prompts, param="prompt", **options))
