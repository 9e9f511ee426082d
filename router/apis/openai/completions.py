"""POST /v1/completions"""

import codecs
from itertools import accumulate
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, PlainValidator

from baton.protocol.jobs import Sample
from baton.router.apis.openai.generation_request import GenerationRequest
from baton.router.apis.openai.renderer import ChoicesRenderer, encoded_list
from baton.router.errors import ApiError
from baton.router.serving.limits import MAX_PROMPT_TOKENS, too_many_tokens
from baton.router.serving.params import Alternatives
from baton.router.serving.preparation import ModelContext, PromptInputs, prepare_request
from baton.router.serving.request import PreparedRequest
from baton.router.text.output_grammar import text_grammar
from baton.router.text.pipeline import Delta
from baton.router.validation import Json

MAX_JOBS = 1024


def _prompts(prompt: Any) -> list[str | list[int]]:
    def one(item: Any) -> str | list[int] | None:
        if not isinstance(item, list):
            return item if isinstance(item, str) else None
        if all(type(token) is int for token in item):
            return item
        is_whole = all(type(token) is int or (type(token) is float and token.is_integer()) for token in item)
        return list(map(int, item)) if is_whole else None

    if (only := one(prompt)) is not None:
        return [only]
    prompts = [one(item) for item in prompt] if isinstance(prompt, list) else [None]
    if None in prompts:
        raise ValueError("give a string, a list of token ids, or a list of either")
    return [each for each in prompts if each is not None]


def _false_means_none(logprobs: Any) -> Any:
    return None if logprobs is False else logprobs


class CompletionRequest(GenerationRequest):
    prompt: Annotated[
        list[str | list[int]], PlainValidator(_prompts, json_schema_input_type=str | list[int] | list[str | list[int]])
    ]
    suffix: str = ""
    """What follows the completion, for models with fill-in-the-middle tokens."""
    max_tokens: int | None = Field(None, ge=0)
    echo: bool = False
    add_special_tokens: bool = True
    logprobs: Annotated[Alternatives | None, BeforeValidator(_false_means_none)] = None


class CompletionRenderer(ChoicesRenderer):
    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"
    request: CompletionRequest

    def __init__(self, request: CompletionRequest, prepared: PreparedRequest) -> None:
        super().__init__(request, prepared, request.logprobs is not None)
        per_prompt = request.choices
        prompts = zip(request.prompt, prepared.jobs[::per_prompt], strict=True) if request.echo else ()
        echoes = [self._echo(sent, job.prompt) for sent, job in prompts]
        self._echoes = [echo for echo in echoes for _ in range(per_prompt)]

    def _echo(self, sent: str | list[int], token_ids: list[int]) -> tuple[str, list[int]]:
        """Returns a prompt's text, and where each of its tokens starts in it."""
        text, utf8 = self.prepared.text, codecs.getincrementaldecoder("utf-8")("replace")
        as_sent = isinstance(sent, str) and not self.request.truncate_prompt_tokens
        pieces = [utf8.decode(text.piece(token_id)) for token_id in token_ids]
        whole = str(sent) if as_sent else "".join(pieces) + utf8.decode(b"", final=True)
        added = max(0, "".join(pieces).find(whole))  # what the tokenizer put in front, such as BOS
        return whole, [min(max(0, start - added), len(whole)) for start in accumulate(map(len, pieces[:-1]), initial=0)]

    def content(self, delta: Delta, streamed: bool, first: bool) -> Json:
        return {"text": (self._echoes[delta.index][0] if first and self._echoes else "") + delta.joined("text")}

    def logprobs(self, delta: Delta, first: bool) -> Json:
        samples, offsets = delta.samples, delta.offsets
        if self._echoes:
            echo, starts = self._echoes[delta.index]
            offsets = [len(echo) + offset for offset in offsets]
            if first:
                unscored = Sample(self.prepared.jobs[delta.index].prompt[0])
                samples, offsets = [unscored, *(delta.prompt_scores or ()), *samples], starts + offsets
        return {
            "tokens": [self.token_name(sample.token_id) for sample in samples],
            "token_logprobs": [sample.logprob for sample in samples],
            "top_logprobs": encoded_list(
                None if sample.logprob is None else self._top_logprobs(sample) for sample in samples
            ),
            "text_offset": offsets,
        }

    def _top_logprobs(self, sample: Sample) -> Json:
        scored = (*sample.alternatives[: self.request.logprobs], (sample.token_id, sample.logprob))
        return {self.token_name(token_id): logprob for token_id, logprob in scored}

    def token_name(self, token_id: int) -> str:
        """Names are keys here and must differ, so a part of a character is spelled out in bytes, as OpenAI does."""
        name, piece = super().token_name(token_id), self.prepared.text.piece(token_id)
        is_broken = "\ufffd" in name and name.encode() != piece
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece) if is_broken else name


def prepare(request: CompletionRequest, context: ModelContext) -> CompletionRenderer:
    if len(request.prompt) * (request.best_of or request.n) > MAX_JOBS:
        raise ApiError(400, f"Prompts times n, or best_of, must be at most {MAX_JOBS}.", param="prompt")
    prompts, may_be_truncated, num_tokens = list[list[int]](), bool(request.truncate_prompt_tokens), 0
    for each in request.prompt:
        prompts.append(
            context.encode(each, "prompt", request.add_special_tokens, may_be_truncated)
            if isinstance(each, str)
            else each
        )
        if (num_tokens := num_tokens + len(prompts[-1])) > MAX_PROMPT_TOKENS:
            raise too_many_tokens("prompt")
    if request.suffix:
        prompts = _with_suffix(prompts, request, context)
    counts = [request.prompt_logprobs, request.logprobs if request.echo else None]
    inputs = PromptInputs(
        prompts,
        "prompt",
        default_max_tokens=16,
        logprobs=request.logprobs,
        prompt_logprobs=max((count for count in counts if count is not None), default=None),
        grammar=text_grammar(context.text, constraint) if (constraint := request.constraint) else None,
        continues_prompt=True,
    )
    return CompletionRenderer(request, prepare_request(request, context, inputs))


def _with_suffix(prompts: list[list[int]], request: CompletionRequest, context: ModelContext) -> list[list[int]]:
    text = context.text
    if request.echo or not text.infill_tokens:
        why = "cannot go with echo" if request.echo else "needs a model with fill-in-the-middle tokens"
        raise ApiError(400, f"suffix {why}; leave it out.", param="suffix")
    before, between, after = text.infill_tokens
    suffix = context.encode(request.suffix, "suffix", add_special_tokens=False)
    if len(prompts) * len(suffix) > MAX_PROMPT_TOKENS:
        raise too_many_tokens("suffix")
    leads = [int(bool(prompt) and prompt[0] == text.bos_id) for prompt in prompts]
    return [[*p[:lead], before, *p[lead:], between, *suffix, after] for p, lead in zip(prompts, leads, strict=True)]
