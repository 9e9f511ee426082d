"""POST /v1/chat/completions"""

from collections.abc import Callable
from dataclasses import replace
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from baton.protocol.jobs import Sample
from baton.router.apis.openai.generation_request import Alternatives, GenerationRequest
from baton.router.apis.openai.messages import MAX_MESSAGES, AudioOptions, ConversationFields, Message
from baton.router.apis.openai.renderer import ChoicesRenderer, encoded_list
from baton.router.errors import ApiError
from baton.router.http.bodies import Json, TokenId
from baton.router.serving.preparation import ModelContext, PromptInputs, check_ids, plan
from baton.router.serving.request_state import PreparedRequest, RequestState
from baton.router.text.chat_template import ChatTemplate
from baton.router.text.conversation import Conversation
from baton.router.text.lark import Lark
from baton.router.text.model_text import ModelText
from baton.router.text.output_grammar import OutputConstraint, chat_grammar
from baton.router.text.parser import CallStart
from baton.router.text.pipeline import Delta
from baton.router.text.placeholders import expand, locate
from baton.router.text.prompting import output_syntax, render_prompt
from baton.router.text.sandboxed_template import UNSANDBOXED_TURNS

_PROMPT_END = 32


class ChatRequest(ConversationFields, GenerationRequest):
    messages: list[Message] = Field(max_length=MAX_MESSAGES)
    prompt_token_ids: list[TokenId] | None = None
    """Used in place of what the template gives."""
    add_special_tokens: bool = False
    """The template writes its own, and there must be no second BOS."""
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


def scorer(text: ModelText, by_id: bool) -> Callable[[Sample], Json]:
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

    def __init__(self, request: ChatRequest, plan: PreparedRequest) -> None:
        super().__init__(request, plan, request.logprobs)
        self._score = scorer(plan.text, request.return_tokens_as_token_ids)
        continued = request.messages[-1:] if request.echo and request.continue_final_message else []
        self._echo = "".join(message.text for message in continued)

    def opening(self) -> Json:
        return {"delta": {"role": "assistant", "content": ""}}

    def content(self, delta: Delta, streamed: bool, first: bool) -> Json:
        text, fields = self._echo * first + delta.joined("text"), dict[str, object]()
        if self.plan.options.syntax:
            if self.request.include_reasoning and (reasoning := delta.joined("reasoning")):
                fields = {"reasoning_content": reasoning, "reasoning": reasoning}
            fields |= self._calls(delta, streamed)
        choice: Json = (
            {"finish_reason": "function_call"} if self.request.functions and delta.finish_reason == "tool_calls" else {}
        )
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
        return {"content": encoded_list(map(self._score, delta.samples)), "refusal": None}

    def whole(self, choices: list[Delta], request_state: RequestState) -> Json:
        return _with_prompt_on_top(super().whole(choices, request_state))

    def chunks(self, delta: Delta, request_state: RequestState) -> list[Json]:
        chunks = super().chunks(delta, request_state)
        return list(map(_with_prompt_on_top, chunks)) if len(chunks) > 1 else chunks


def _with_prompt_on_top(reply: Json) -> Json:
    """That is where vLLM's clients look for it."""
    return reply | {key: value for key, value in reply["choices"][0].items() if key.startswith("prompt_")}


def template_for(conversation: Conversation, context: ModelContext) -> ChatTemplate:
    if conversation.template is None:
        template = context.text.tool_template if conversation.tools.shown else context.text.template
        if len(conversation.turns) > UNSANDBOXED_TURNS:
            template = context.sandboxed_template(template.source)
    elif context.trusts_templates:
        template = context.sandboxed_template(conversation.template)
    else:
        raise ApiError(400, "A template in a request needs --trust-request-chat-template.", param="chat_template")
    if "documents" in conversation.template_arguments and "documents" not in template.source:
        raise ApiError(400, "This model's template takes no documents; put them in a message.", param="documents")
    return template


def chat_tokens(
    conversation: Conversation, context: ModelContext, add_special_tokens: bool, may_be_cut: bool
) -> list[int]:
    template, param = template_for(conversation, context), conversation.param
    if not template.source:
        raise ApiError(400, "This model has no chat template; use /v1/completions, or --chat-template.", param=param)
    if not conversation.turns:
        raise ApiError(400, f"{param} is empty; send at least one message.", param=param)
    prompt = context.encode(render_prompt(conversation, template), param, add_special_tokens, may_be_cut, True)
    return expand(prompt, conversation, context.placeholders, context.text.assets.image_token)


def chat_inputs(
    conversation: Conversation,
    context: ModelContext,
    prompt: list[int],
    shape: OutputConstraint | None,
    has_tools: bool,
) -> PromptInputs:
    """`has_tools` is whether the request has any, even if none may be called."""
    text, template, use = context.text, template_for(conversation, context), conversation.tools
    syntax = output_syntax(conversation, template, text.decode(prompt[-_PROMPT_END:]), is_document=shape is not None)
    if has_tools and not use.allowed and not shape and syntax.format.text_prefix:  # no one token starts its calls
        shape = OutputConstraint(Lark.without, "tool_choice")
    grammar = chat_grammar(text, syntax, use, shape, untrained=bool(use.allowed) and not template.shows_tools)
    is_withheld = has_tools and not use.allowed and not grammar and not syntax.format.leads
    return PromptInputs(
        [prompt],
        conversation.param,
        grammar=grammar,
        syntax=syntax if syntax.markup else None,
        continues_prompt=conversation.ending == "continue",
        banned=tuple(filter(None, [text.token_id(syntax.format.trigger)])) if is_withheld else (),
        mm_items=locate(prompt, conversation, context.placeholders, text.assets.image_token),
    )


def prepare(request: ChatRequest, context: ModelContext) -> ChoicesRenderer:
    if request.top_logprobs and not request.logprobs:
        raise ApiError(400, "top_logprobs needs logprobs to be true.", param="top_logprobs")
    conversation = request.conversation()
    if request.attachments and request.prompt_token_ids:
        raise ApiError(400, "prompt_token_ids cannot go with media; leave it out.", param="prompt_token_ids")
    if prompt := request.prompt_token_ids:
        check_ids(prompt, context.text, "prompt_token_ids")
    else:
        prompt = chat_tokens(conversation, context, request.add_special_tokens, bool(request.truncate_prompt_tokens))
    wanted = chat_inputs(conversation, context, prompt, request.shape, bool(request.tools or request.functions))
    if wanted.syntax and not request.separate_reasoning:
        if wanted.syntax.format.text_prefix:
            raise ApiError(400, "This model's reasoning is always separate; leave it out.", param="separate_reasoning")
        wanted = wanted._replace(syntax=replace(wanted.syntax, thinking=None, starts_thinking=False))
    logprobs = request.top_logprobs if request.logprobs else None
    return ChatRenderer(
        request, plan(request, context, wanted._replace(logprobs=logprobs, prompt_logprobs=request.prompt_logprobs))
    )
