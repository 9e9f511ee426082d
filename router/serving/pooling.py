"""Turns texts, or pairs of them, into the jobs of a model that gives embeddings or scores."""

from typing import Literal, NamedTuple

import msgspec
from pydantic import Field

from baton.protocol.jobs import POOLING_SAMPLING, Job, PoolingParams
from baton.router.errors import ApiError
from baton.router.serving import limits
from baton.router.serving.preparation import ModelContext
from baton.router.serving.request import PreparedRequest
from baton.router.text.pipeline import TextOptions
from baton.router.text.special_tokens import Frame
from baton.router.validation import RequestBody

MAX_INPUTS = 2048
BYTES_PER_VALUE = 60
"""Roughly the router's memory for one value of an embedding, until its reply is sent."""
_NO_FRAME = Frame([], [], [], None)


class PoolingFields(RequestBody):
    """The fields that all requests to such a model share, under vLLM's names."""

    truncate_prompt_tokens: int | None = Field(None, ge=-1)
    """Cuts each input to this many tokens, or with -1 to what the model takes. Otherwise a longer one is refused."""
    truncation_side: Literal["right", "left"] = "right"
    add_special_tokens: bool = True
    priority: int = Field(0, ge=-(2**63), lt=2**63)
    cache_salt: str = Field("", max_length=1024)
    request_id: str | None = Field(None, max_length=256)


class Input(NamedTuple):
    content: str | list[int]
    param: str
    max_tokens: int | None = None


class PoolingJobs:
    """Collects the jobs of one request."""

    def __init__(self, fields: PoolingFields, context: ModelContext, params: PoolingParams) -> None:
        assert context.text.assets.pooling
        self._fields = fields
        self._context = context
        self._params = params
        self._assets = context.text.assets.pooling
        self._jobs: list[Job] = []
        self._num_tokens = 0
        self._tokenized: dict[str, list[int]] = {}

    def add(self, single: Input, prompt: str = "") -> None:
        """Token ids are taken as they are, with no special tokens added."""
        if isinstance(single.content, str):
            frame, ids = self._frame(is_pair=False), self._encode(single._replace(content=prompt + single.content))
        else:
            frame, ids = _NO_FRAME, self._checked(single.content, single.param)
        self._add_job([*frame.before, *self._cut(ids, self._room(frame, len(ids), single.param)), *frame.after], single)

    def add_pair(self, query: Input, document: Input) -> None:
        """The longer of the two texts is cut first, as in `transformers`."""
        frame, first, second = self._frame(is_pair=True), self._encode(query), self._encode(document)
        room = self._room(frame, len(first) + len(second), document.param)
        if len(first) > len(second):
            second = self._cut(second, room // 2)
        first = self._cut(first, max(room // 2, room - len(second)))
        prompt = [*frame.before, *first, *frame.between, *self._cut(second, room - len(first)), *frame.after]
        boundary = None if frame.first_typed is None else len(frame.before) + len(first) + frame.first_typed
        self._add_job(prompt, document, boundary)

    def prepared(self) -> PreparedRequest:
        context, fields = self._context, self._fields
        reply_bytes = BYTES_PER_VALUE * len(self._jobs) * (self._params.dimensions or self._assets.dimensions)
        options, priority = TextOptions(silent=True), fields.priority
        return PreparedRequest(
            context.model, context.text, self._jobs, options, priority, None, context.adapter, reply_bytes=reply_bytes
        )

    def _frame(self, is_pair: bool) -> Frame:
        text = self._context.text
        return (text.pair_frame if is_pair else text.frame) if self._fields.add_special_tokens else _NO_FRAME

    def _encode(self, given: Input) -> list[int]:
        text = given.content
        assert isinstance(text, str)
        if (ids := self._tokenized.get(text)) is None:
            ids = self._context.encode(text.lower() if self._assets.lower_case else text, given.param, False, True)
            self._count(len(ids), given.param)
            self._tokenized[text] = ids
        return self._cut(ids, given.max_tokens) if given.max_tokens else ids

    def _checked(self, ids: list[int], param: str) -> list[int]:
        if ids and not 0 <= min(ids) <= max(ids) < self._context.text.assets.vocab_size:
            advice = "send text, as LangChain does with check_embedding_ctx_length=False"
            raise ApiError(400, f"{param} has token ids of another tokenizer than this model's; {advice}.", param=param)
        return ids

    def _room(self, frame: Frame, length: int, param: str) -> int:
        """Returns how many tokens of text an input may have, and refuses it if it has more and may not be cut."""
        most, asked = self._context.model.max_model_len, self._fields.truncate_prompt_tokens
        if asked and not (asked == -1 or frame.length < asked <= most):
            message = f"truncate_prompt_tokens must be -1, or from {frame.length + 1} to {most}."
            raise ApiError(400, message, param="truncate_prompt_tokens")
        if not asked and frame.length + length > most:
            message = f"This model's maximum context length is {most} tokens, but {param} has {frame.length + length}; "
            message += "shorten it, or send truncate_prompt_tokens: -1."
            raise ApiError(400, message, param=param, code="context_length_exceeded")
        return (asked if asked and asked > 0 else most) - frame.length

    def _cut(self, ids: list[int], length: int) -> list[int]:
        return ids[:length] if self._fields.truncation_side == "right" else ids[max(0, len(ids) - length) :]

    def _count(self, num_tokens: int, param: str) -> None:
        self._num_tokens += num_tokens
        if self._num_tokens > 2 * limits.MAX_PROMPT_TOKENS:  # A text counts when it is tokenized, and again in its job.
            raise limits.too_many_tokens(param)

    def _add_job(self, prompt: list[int], given: Input, second_segment: int | None = None) -> None:
        if not prompt:
            raise ApiError(400, f"{given.param} has no tokens; send some text.", param=given.param)
        self._count(len(prompt), given.param)
        context, params = self._context, msgspec.structs.replace(self._params, second_segment=second_segment)
        adapter = context.model.adapters().get(context.adapter, "") if context.adapter else ""
        salt = self._fields.cache_salt
        self._jobs.append(Job("", prompt, POOLING_SAMPLING, cache_salt=salt, adapter=adapter, pooling=params))
