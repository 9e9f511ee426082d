"""POST /v1/chat/completions"""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from router.api.bodies import Body
from router.api.rendering import Json, Rendering
from router.api.sampling import MAX_ALTERNATIVES, GenerationRequest, encode, plan
from router.cluster.fleet import ServedModel
from router.errors import ApiError
from router.text.model_text import ModelText
from router.text.pipeline import Delta


def _joined(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    if not all(isinstance(p, dict) and p.get("type") == "text" and isinstance(p.get("text"), str) for p in content):
        raise ValueError('this model takes only parts like {"type": "text", "text": "..."}')
    return "\n".join(part["text"] for part in content)


class Message(Body):
    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[str, BeforeValidator(_joined)]
    name: str | None = None

    def for_template(self) -> Json:
        message = {"role": "system" if self.role == "developer" else self.role, "content": self.content}
        return {**message, "name": self.name} if self.name else message


class ChatRequest(GenerationRequest):
    messages: list[Message] = Field(min_length=1, max_length=10_000, fail_fast=True)
    add_special_tokens: bool = False  # the template writes its own, and there must be no second BOS
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_ALTERNATIVES)


class Chat(Rendering):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def opening(self, index: int) -> Json:
        return {"delta": {"role": "assistant", "content": ""}}

    def content(self, delta: Delta, streamed: bool) -> Json:
        if streamed:
            return {"delta": {"content": delta.text}}
        return {"message": {"role": "assistant", "content": delta.text, "refusal": None}}

    def logprobs(self, delta: Delta) -> Json:
        content = [
            {
                **self._scored(sample.token_id, sample.logprob),
                "top_logprobs": [self._scored(*alternative) for alternative in sample.alternatives],
            }
            for sample in delta.samples
        ]
        return {"content": content, "refusal": None}

    def _scored(self, token_id: int, logprob: float | None) -> Json:
        piece = self.plan.text.piece(token_id)
        return {"token": piece.decode(errors="replace"), "logprob": logprob, "bytes": list(piece)}


def prepare(request: ChatRequest, model: ServedModel, text: ModelText) -> Rendering:
    if request.top_logprobs and not request.logprobs:
        raise ApiError(400, "top_logprobs needs logprobs to be true.", param="top_logprobs")
    if any((message.model_extra or {}).get("tool_calls") for message in request.messages):
        raise ApiError(400, "tool_calls are not supported; leave them out.", param="messages")
    rendered = text.render_chat([message.for_template() for message in request.messages])
    prompt = encode(model, text, rendered, "messages", request.add_special_tokens)
    logprobs = request.top_logprobs if request.logprobs else None
    options: Json = {"default_max_tokens": None, "logprobs": logprobs, "continues_prompt": False}
    return Chat(request, plan(request, model, text, [prompt], param="messages", **options))
