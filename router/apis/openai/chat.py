"""POST /v1/chat/completions"""

from collections.abc import Callable
from dataclasses import replace
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from baton.protocol.jobs import Sample
from baton.router.apis.openai.generation_request import GenerationRequest
from baton.router.apis.openai.messages import MAX_MESSAGES, AudioOptions, ConversationFields, Message
from baton.router.apis.openai.renderer import ChoicesRenderer, encoded_list
from baton.router.errors import ApiError
from baton.router.serving.chat_prompt import chat_inputs, chat_tokens
from baton.router.serving.params import Alternatives
from baton.router.serving.preparation import ModelContext, check_ids, prepare_request
from baton.router.serving.request import PreparedRequest
from baton.router.serving.request_state import RequestState
from baton.router.text.model_text import ModelText
from baton.router.text.parser import CallStart
from baton.router.text.pipeline import Delta
from baton.router.validation import Json, TokenId


class ChatRequest(ConversationFields, GenerationRequest):
    messages: list[Message] = Field(max_length=MAX_MESSAGES)
    prompt_token_ids: list[TokenId] | None = None
    """These tokens are used in place of what the chat template gives."""
    add_special_tokens: bool = False
    """It is off by default, because the chat template writes its own BOS token."""
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    include_reasoning: bool = True
    separate_reasoning: bool = True
    echo: bool = False
    """Starts the answer with the message that it continues."""
    modalities: list[Literal["text", "audio", "image"]] = Field(["text"], max_length=3)
    audio: Annotated[AudioOptions | None, BeforeValidator(lambda options: options or None)] = None

    @property
    def audio_options(self) -> AudioOptions:
        return self.audio or AudioOptions(format="pcm16" if self.stream else "wav")


def logprob_renderer(text: ModelText, by_id: bool) -> Callable[[Sample], Json]:
    """Returns a function that renders one token's logprobs as chat and Responses give them."""

    def scored(token_id: int, logprob: float | None) -> Json:
        piece = text.piece(token_id)
        name = f"token_id:{token_id}" if by_id else piece.decode(errors="replace")
        return {"token": name, "logprob": logprob, "bytes": list(piece)}

    return lambda s: scored(s.token_id, s.logprob) | {"top_logprobs": [scored(*each) for each in s.alternatives]}


class ChatRenderer(ChoicesRenderer):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    request: ChatRequest

    def __init__(self, request: ChatRequest, prepared: PreparedRequest) -> None:
        super().__init__(request, prepared, request.logprobs)
        self._render_logprobs = logprob_renderer(prepared.text, request.return_tokens_as_token_ids)
        continued = request.messages[-1:] if request.echo and request.continue_final_message else []
        self._echo = "".join(message.text for message in continued)

    def opening(self) -> Json:
        return {"delta": {"role": "assistant", "content": ""}}

    def content(self, delta: Delta, streamed: bool, first: bool) -> Json:
        text, fields = delta.joined("text"), dict[str, object]()
        if first:
            text = self._echo + text
        if self.prepared.options.syntax:
            if self.request.include_reasoning and (reasoning := delta.joined("reasoning")):
                fields = {"reasoning_content": reasoning, "reasoning": reasoning}
            fields |= self._calls(delta, streamed)
        choice: Json = {}
        if self.request.functions and delta.finish_reason == "tool_calls":
            choice["finish_reason"] = "function_call"
        if streamed:
            return choice | {"delta": fields | {"content": text} if text or not fields else fields}
        is_only_calls = not text and fields.keys() & {"tool_calls", "function_call"}
        return choice | {
            "message": {"role": "assistant", "content": None if is_only_calls else text, "refusal": None, **fields}
        }

    def _calls(self, delta: Delta, streamed: bool) -> Json:
        """In a stream, a call's id, type and name come only with its first delta."""
        texts: dict[CallStart, list[str]] = {}
        for part in delta.parts:
            if part.call:
                texts.setdefault(part.call, []).append(part.text)
        begun, calls = {part.call for part in delta.parts if part.kind == "call"}, []
        for call, pieces in texts.items():
            kind, key = ("custom", "input") if call.custom else ("function", "arguments")
            entry: Json = {kind: {key: "".join(pieces)}}
            if call in begun:
                entry = {"id": call.id, "type": kind, kind: {"name": call.name, **entry[kind]}}
            calls.append({"index": call.number, **entry} if streamed else entry)
        if not calls:
            return {}
        return {"function_call": calls[0]["function"]} if self.request.functions else {"tool_calls": calls}

    def logprobs(self, delta: Delta, first: bool) -> Json:
        return {"content": encoded_list(map(self._render_logprobs, delta.samples)), "refusal": None}

    def body(self, state: RequestState) -> Json:
        return _with_prompt_on_top(super().body(state))

    def chunks(self, delta: Delta, state: RequestState) -> list[Json]:
        chunks = super().chunks(delta, state)
        return list(map(_with_prompt_on_top, chunks)) if len(chunks) > 1 else chunks


def _with_prompt_on_top(reply: Json) -> Json:
    """Copies the prompt's token ids and logprobs to the top of the reply, where vLLM's clients look for them."""
    return reply | {key: value for key, value in reply["choices"][0].items() if key.startswith("prompt_")}


def prepare(request: ChatRequest, context: ModelContext) -> ChatRenderer:
    if request.top_logprobs and not request.logprobs:
        raise ApiError(400, "top_logprobs needs logprobs to be true.", param="top_logprobs")
    conversation = request.conversation()
    if request.attachments and request.prompt_token_ids:
        raise ApiError(400, "prompt_token_ids cannot go with media; leave it out.", param="prompt_token_ids")
    if prompt := request.prompt_token_ids:
        check_ids(prompt, context.text, "prompt_token_ids")
    else:
        prompt = chat_tokens(conversation, context, request.add_special_tokens, bool(request.truncate_prompt_tokens))
    inputs = chat_inputs(conversation, context, prompt, request.constraint, bool(request.tools or request.functions))
    if inputs.syntax and not request.separate_reasoning:
        if inputs.syntax.format.text_prefix:
            raise ApiError(400, "This model's reasoning is always separate; leave it out.", param="separate_reasoning")
        if inputs.syntax.thinking and request.thinking_token_budget is not None:
            raise ApiError(400, "A thinking budget needs separate_reasoning.", param="separate_reasoning")
        inputs = inputs._replace(syntax=replace(inputs.syntax, thinking=None, starts_thinking=False))
    logprobs = request.top_logprobs if request.logprobs else None
    inputs = inputs._replace(logprobs=logprobs, prompt_logprobs=request.prompt_logprobs)
    return ChatRenderer(request, prepare_request(request, context, inputs))
