"""The shapes of replies, for /docs. Replies are built as plain dicts, for speed, and tests hold them to these."""

from typing import Any, Literal

import fastapi
import msgspec
from pydantic import BaseModel, ConfigDict

from baton.router.errors import ApiError


class Reply(BaseModel):
    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True)


class Problem(Reply):
    message: str
    type: str
    param: str | None
    code: str | None


class Error(Reply):
    error: Problem


class Usage(Reply):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: dict[Literal["cached_tokens"], int]
    completion_tokens_details: dict[Literal["reasoning_tokens"], int]


class Timings(Reply):
    queue_ms: float
    """From arrival until a worker took the request."""
    prompt_ms: float
    """From then until the first token."""
    transfer_ms: float
    """How long decoding still waited for the KV after the first token."""
    predicted_ms: float
    """From the first token to the last."""
    prompt_n: int
    cache_n: int
    predicted_n: int
    prompt_per_second: float
    predicted_per_second: float
    prompt_per_token_ms: float
    predicted_per_token_ms: float


class RankedToken(Reply):
    logprob: float
    rank: int
    decoded_token: str


class OfPrompt(Reply):
    prompt_token_ids: list[int] | None = None
    prompt_logprobs: list[dict[str, RankedToken] | None] | None = None


class Choice(OfPrompt):
    index: int
    finish_reason: Literal["stop", "length", "tool_calls", "function_call", "abort"] | None
    stop_reason: str | int | None = None
    """The stop string, pattern or token that ended the choice, unless it is one of the model's own end tokens."""
    matched_stop: str | int | None = None
    """The same, with those."""
    token_ids: list[int] | None = None
    hidden_states: list[float] | None = None


class Generated(Reply):
    id: str
    created: int
    model: str
    usage: Usage | None = None
    timings: Timings | None = None
    sglext: dict[str, dict[str, int] | str] | None = None
    metadata: dict[Literal["weight_version"], str] | None = None


class TextLogprobs(Reply):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class TextChoice(Choice):
    text: str
    logprobs: TextLogprobs | None


class Completion(Generated):
    """A whole reply, or one chunk of a stream."""

    object: Literal["text_completion"]
    choices: list[TextChoice]


class ScoredToken(Reply):
    token: str
    logprob: float
    bytes: list[int]
    top_logprobs: list["ScoredToken"] | None = None


class ChatLogprobs(Reply):
    content: list[ScoredToken]
    refusal: None


class ToolCall(Reply):
    index: int | None = None
    id: str | None = None
    type: Literal["function", "custom"] | None = None
    function: dict[Literal["name", "arguments"], str] | None = None
    custom: dict[Literal["name", "input"], str] | None = None


class ChatMessage(Reply):
    role: Literal["assistant"] | None = None
    content: str | list[dict[str, Any]] | None = None
    """An image model's is a list of `image_url` parts."""
    audio: dict[Literal["id", "data", "transcript", "expires_at"], str | int] | None = None
    refusal: None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[ToolCall] | None = None
    function_call: dict[Literal["name", "arguments"], str] | None = None
    hidden_states: list[float] | None = None


class ChatChoice(Choice):
    message: ChatMessage | None = None
    delta: ChatMessage | None = None
    """In a stream, in place of `message`."""
    logprobs: ChatLogprobs | None


class ChatCompletion(Generated, OfPrompt):
    """A whole reply, or one chunk of a stream."""

    object: Literal["chat.completion", "chat.completion.chunk"]
    choices: list[ChatChoice]


class Model(Reply):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    max_model_len: int | None = None
    role: str | None = None
    """Of a media pool."""
    task: Literal["embed", "score"] | None = None
    """Of a model that generates no text."""
    simulated: bool = False
    parent: str | None = None
    """Of an adapter."""


class Models(Reply):
    object: Literal["list"]
    data: list[Model]


class Tokens(Reply):
    count: int
    max_model_len: int
    tokens: list[int]
    token_strs: list[str] | None


class Text(Reply):
    prompt: str
    text: str


class Response(BaseModel):
    """OpenAI's response object. It also repeats the request's settings. A stream is OpenAI's events."""

    model_config = ConfigDict(use_attribute_docstrings=True)

    id: str
    object: Literal["response"]
    created_at: int
    model: str
    status: Literal["queued", "in_progress", "completed", "incomplete", "failed", "cancelled"]
    output: list[dict[str, Any]]
    output_text: str
    usage: dict[str, Any] | None
    error: dict[Literal["code", "message"], str] | None
    incomplete_details: dict[Literal["reason"], str] | None
    weight_version: str | None = None
    """Once it has ended."""
    ignored_tools: list[str]
    """The types of the hosted tools that were left out."""


class Conversation(Reply):
    id: str
    object: Literal["conversation"]
    created_at: int
    metadata: dict[str, str]


class Done(Reply):
    status: Literal["success"]
    weight_version: str | None = None


class Deleted(Reply):
    id: str
    object: Literal["response", "video.deleted", "conversation.deleted", "file"]
    deleted: bool


class Items(Reply):
    object: Literal["list"]
    data: list[dict[str, Any]]
    has_more: bool
    first_id: str | None
    last_id: str | None


def page_of(items: list[dict[str, Any]], has_more: bool) -> dict[str, Any]:
    ends = {"first_id": items[0]["id"] if items else None, "last_id": items[-1]["id"] if items else None}
    return {"object": "list", "data": items, "has_more": has_more, **ends}


def page_after(items: list[dict[str, Any]], after: str | None, limit: int, order: str) -> dict[str, Any]:
    """Returns a page of items, which are given oldest first."""
    ordered = items[::-1] if order == "desc" else items
    places = {item["id"]: place for place, item in enumerate(ordered, 1)}
    if after is not None and after not in places:
        raise ApiError(400, f"There is no item {after[:100]!r} to go on after.", param="after")
    rest = ordered[places.get(after, 0) :]
    return page_of(rest[:limit], has_more=len(rest) > limit)


def as_json(content: dict[str, Any]) -> fastapi.Response:
    """FastAPI's own encoding of a large reply would stall every stream."""
    return fastapi.Response(msgspec.json.encode(content), media_type="application/json")


class Transcription(Reply):
    text: str
    usage: dict[str, Any]
    task: str | None = None
    language: str | None = None
    duration: float | None = None
    segments: list[dict[str, Any]] | None = None


class Image(Reply):
    width: int
    height: int
    seed: int
    b64_json: str | None = None
    url: str | None = None


class Images(Reply):
    created: int
    data: list[Image]
    output_format: str
    size: str


class Video(Reply):
    id: str
    object: Literal["video"]
    model: str
    status: Literal["queued", "in_progress", "completed", "failed"]
    progress: int
    created_at: int
    completed_at: int | None
    expires_at: int
    error: dict[Literal["code", "message"], str] | None
    prompt: str
    size: str
    seconds: str
    duration: float
    fps: int
    n: int
    seed: int


class InputTokens(Reply):
    object: Literal["response.input_tokens"]
    input_tokens: int
