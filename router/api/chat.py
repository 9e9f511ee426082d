"""POST /v1/chat/completions"""

from dataclasses import replace

from pydantic import Field

from router.answer import Answer, Plan
from router.api.bodies import Json, TokenId
from router.api.messages import MAX_MESSAGES, ConversationFields, Message
from router.api.planning import Context, Wanted, check_ids, plan
from router.api.rendering import Rendering
from router.api.sampling import Alternatives, GenerationRequest
from router.errors import ApiError
from router.text.answer_grammar import chat_grammar
from router.text.chat_template import ChatTemplate
from router.text.conversation import Conversation
from router.text.parser import CallStart
from router.text.pipeline import Delta
from router.text.prompting import answer_syntax, render_prompt

_PROMPT_END = 32


class ChatRequest(ConversationFields, GenerationRequest):
    messages: list[Message] = Field(max_length=MAX_MESSAGES, fail_fast=True)
    prompt_token_ids: list[TokenId] | None = Field(None, fail_fast=True)
    """Used in place of what the template gives."""
    add_special_tokens: bool = False
    """The template writes its own, and there must be no second BOS."""
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    include_reasoning: bool = True
    separate_reasoning: bool = True
    echo: bool = False
    """Starts the answer with the message that it continues."""


class Chat(Rendering):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    request: ChatRequest

    def __init__(self, request: ChatRequest, plan: Plan) -> None:
        super().__init__(request, plan, request.logprobs)
        continued = request.messages[-1:] if request.echo and request.continue_final_message else []
        self._echo = "".join(message.content or "" for message in continued)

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
        content = [
            {
                **self._scored(sample.token_id, sample.logprob),
                "top_logprobs": [self._scored(*alternative) for alternative in sample.alternatives],
            }
            for sample in delta.samples
        ]
        return {"content": content, "refusal": None}

    def _scored(self, token_id: int, logprob: float | None) -> Json:
        return {"token": self.token_name(token_id), "logprob": logprob, "bytes": list(self.plan.text.piece(token_id))}

    def whole(self, choices: list[Delta], answer: Answer) -> Json:
        """vLLM's clients look for what is said of the prompt at the top level."""
        reply = super().whole(choices, answer)
        return reply | {key: value for key, value in reply["choices"][0].items() if key.startswith("prompt_")}


def template_for(conversation: Conversation, context: Context) -> ChatTemplate:
    if conversation.template is None:
        template = context.text.tool_template if conversation.tools.shown else context.text.template
    elif context.trusts_templates:
        template = ChatTemplate(conversation.template, context.text.assets)
    else:
        raise ApiError(400, "A template in a request needs --trust-request-chat-template.", param="chat_template")
    if "documents" in conversation.template_arguments and "documents" not in template.source:
        raise ApiError(400, "This model's template takes no documents; put them in a message.", param="documents")
    return template


def chat_tokens(conversation: Conversation, context: Context, add_special_tokens: bool, may_be_cut: bool) -> list[int]:
    template, param = template_for(conversation, context), conversation.param
    if not template.source:
        raise ApiError(400, "This model has no chat template; use /v1/completions, or --chat-template.", param=param)
    if not conversation.turns:
        raise ApiError(400, f"{param} is empty; send at least one message.", param=param)
    return context.encode(render_prompt(conversation, template), param, add_special_tokens, may_be_cut)


def prepare(request: ChatRequest, context: Context) -> Rendering:
    if request.top_logprobs and not request.logprobs:
        raise ApiError(400, "top_logprobs needs logprobs to be true.", param="top_logprobs")
    conversation, text, shape = request.conversation(), context.text, request.shape
    if prompt := request.prompt_token_ids:
        check_ids(prompt, text, "prompt_token_ids")
    else:
        prompt = chat_tokens(conversation, context, request.add_special_tokens, bool(request.truncate_prompt_tokens))
    template, use = template_for(conversation, context), conversation.tools
    syntax = answer_syntax(conversation, template, text.decode(prompt[-_PROMPT_END:]), is_document=shape is not None)
    grammar = chat_grammar(text, syntax, use, shape, untrained=bool(use.allowed) and not template.shows_tools)
    if not request.separate_reasoning:
        syntax = replace(syntax, thinking=None, starts_thinking=False)
    is_withheld = (request.tools or request.functions) and not use.allowed and not grammar and not syntax.format.leads
    wanted = Wanted(
        [prompt],
        "messages",
        logprobs=request.top_logprobs if request.logprobs else None,
        prompt_logprobs=request.prompt_logprobs,
        grammar=grammar,
        syntax=syntax if syntax.markup else None,
        continues_prompt=conversation.ending == "continue",
        banned=tuple(filter(None, [text.token_id(syntax.format.trigger)])) if is_withheld else (),
    )
    return Chat(request, plan(request, context, wanted))
