"""How a request's fields and prompts become jobs."""

import secrets
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec
import regex
from msgspec import structs

from baton.protocol.jobs import Job, MultiModalItem, SamplingParams
from baton.router.apis.openai.generation_request import GenerationRequest
from baton.router.cluster.worker_registry import ServedModel
from baton.router.errors import ApiError
from baton.router.serving import limits
from baton.router.serving.attachments import MAX_REQUEST_BYTES
from baton.router.serving.optional_features import adapter_for, room_for_beams, with_extras
from baton.router.serving.request_state import PreparedRequest
from baton.router.text.model_text import ModelText
from baton.router.text.parser import OutputSyntax
from baton.router.text.pipeline import TextOptions
from baton.router.text.placeholders import Placeholder
from baton.router.text.sandboxed_template import SandboxedTemplate
from baton.runtime.isolation.sandbox import SandboxError

UNSANDBOXED_CHARACTERS = 1 << 18
"""A longer text is tokenized in a sandbox."""
MAX_PATTERN_BYTES = 4 << 20


@dataclass(frozen=True)
class ModelContext:
    """What a request is prepared against."""

    model: ServedModel
    text: ModelText
    trusts_templates: bool
    adapter: str | None = None
    """The one that `model` names."""
    placeholders: tuple[Placeholder, ...] = ()
    """The request's pictures."""
    _templates: dict[str, SandboxedTemplate] = field(default_factory=dict)

    def sandboxed_template(self, source: str) -> SandboxedTemplate:
        """A request has one sandbox for a template, so that the template is compiled only once."""
        if source not in self._templates:
            self._templates[source] = SandboxedTemplate(source, self.text)
        return self._templates[source]

    def encode(
        self, prompt: str, param: str, add_special_tokens: bool, may_be_cut: bool = False, is_rendered: bool = False
    ) -> list[int]:
        """`is_rendered` is for what a chat template gave."""
        if not may_be_cut and len(prompt) > self.model.max_model_len * self.text.longest_token:  # spare the tokenizer
            raise _too_long(self.model, f"the prompt has {len(prompt)} characters; shorten it", param)
        if len(prompt) > limits.MAX_PROMPT_CHARACTERS:
            raise limits.too_many_tokens(param)
        if len(prompt) <= UNSANDBOXED_CHARACTERS:
            return (self.text.encode_prompt if is_rendered else self.text.encode)(prompt, add_special_tokens)
        try:
            token_ids = self.text.sandbox.encode(prompt, add_special_tokens, is_rendered, limits.MAX_PROMPT_TOKENS)
        except SandboxError as error:
            raise ApiError(400, f"{param} cannot be tokenized: {error}; shorten it.", param=param) from None
        if token_ids is None:
            raise limits.too_many_tokens(param)
        return token_ids


class PromptInputs(NamedTuple):
    """What differs between the APIs."""

    prompts: list[list[int]]
    param: str
    """The field that the prompts came from."""
    default_max_tokens: int | None = None
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    grammar: str | None = None
    syntax: OutputSyntax | None = None
    continues_prompt: bool = False
    banned: tuple[int, ...] = ()
    mm_items: tuple[MultiModalItem, ...] = ()


def plan(request: GenerationRequest, context: ModelContext, wanted: PromptInputs) -> PreparedRequest:
    model, text = context.model, context.text
    choices = request.best_of or request.n
    if choices < request.n or (choices > request.n and request.stream and not request.use_beam_search):
        raise ApiError(400, "best_of must be at least n, and in a stream equal to it.", param="best_of")
    sampling = with_extras(_sampling(request, text, wanted), request, model, len(wanted.prompts), wanted.grammar)
    adapter = adapter_for(request, model, context.adapter)
    digest = model.adapters().get(adapter, "") if adapter else ""
    salts, num_jobs = [request.cache_salt, request.extra_key], choices * len(wanted.prompts)
    salt = msgspec.json.encode(salts).decode() if any(salts) else ""
    listed, copied = (sampling.allowed_token_ids, request.logit_bias), (wanted.grammar or "", sampling.custom_params)
    limits.check_copies(request, num_jobs, sum(map(len, listed)), sum(map(len, copied)))
    limits.check_alternatives(request, num_jobs, wanted.logprobs)
    if (picture_bytes := request.choices * sum(len(each.data) for each in wanted.mm_items)) > MAX_REQUEST_BYTES:
        message = f"Each choice takes a copy of the images, {picture_bytes >> 20} MiB in all; lower n, or shrink them."
        raise ApiError(400, message, param="n", code="invalid_media")
    jobs = []
    for whole in wanted.prompts:
        if not (prompt := _truncated(whole, request, model)):
            raise ApiError(400, "The prompt has no tokens; send some text.", param=wanted.param)
        if wanted.mm_items and len(prompt) < len(whole):
            raise _too_long(model, "a prompt with images cannot be truncated; shorten it", "truncate_prompt_tokens")
        max_tokens = _max_tokens(request, model, len(prompt), wanted)
        check_ids(prompt, text, wanted.param)
        own = structs.replace(sampling, max_tokens=max_tokens)
        if request.seed is None:
            own = structs.replace(own, seed=secrets.randbits(63))
        for choice in range(request.choices):  # the first choice scores the prompt for all
            each = structs.replace(own.without_prompt_scores(), choice=choice) if choice else own
            jobs.append(
                Job("", prompt, each, cache_salt=salt, grammar=wanted.grammar, adapter=digest, mm_items=wanted.mm_items)
            )
    options = TextOptions(
        stops=request.stop,
        stop_patterns=_stop_patterns(request, text),
        keep_stop=request.include_stop_str_in_output,
        min_tokens=request.min_tokens,
        # A grammar lets only those through that it names.
        skip_special_tokens=request.skip_special_tokens and (not wanted.grammar or request.include_stop_str_in_output),
        continues_prompt=wanted.continues_prompt,
        syntax=wanted.syntax,
        silent=request.max_tokens == 0 and not request.max_completion_tokens,
        alternatives=wanted.logprobs or 0,
    )
    affinity = request.prompt_cache_key or request.session_id or None
    prompt_tokens = sum(len(job.prompt) for job in jobs[:: request.choices])
    reply_bytes = limits.bytes_for_prompts(request, prompt_tokens, wanted.prompt_logprobs)
    return PreparedRequest(model, text, jobs, options, request.priority, affinity, adapter, reply_bytes=reply_bytes)


def _stop_patterns(request: GenerationRequest, text: ModelText) -> list["regex.Pattern[str]"]:
    """They are compiled here only after a sandbox has shown that to be cheap."""
    size = 0
    for index, pattern in enumerate(request.stop_regex):
        place = request.item_sent_as("stop_regex", index)
        try:
            size += text.sandbox.size_of_pattern(pattern)
        except SandboxError as error:
            raise ApiError(400, f"{place} is not a usable regular expression: {error}.", param=place) from None
        if size > MAX_PATTERN_BYTES:
            message = f"With its repeats written out, stop_regex takes over {MAX_PATTERN_BYTES >> 20} MiB; simplify it."
            raise ApiError(400, message, param=place)
    return [regex.compile(pattern, cache_pattern=False) for pattern in request.stop_regex]


def _sampling(request: GenerationRequest, text: ModelText, wanted: PromptInputs) -> SamplingParams:
    defaults = text.assets
    for param in ("stop_token_ids", "logit_bias", "allowed_token_ids"):
        check_ids(getattr(request, param) or (), text, param)
    if request.allowed_token_ids and wanted.grammar:
        raise ApiError(400, "allowed_token_ids cannot go with a grammar; leave it out.", param="allowed_token_ids")
    if set(request.logits_processors) - set(defaults.logits_processors):
        param, names = request.sent_as("logits_processors"), ", ".join(defaults.logits_processors) or "there are none"
        raise ApiError(
            400, f"{param} takes only the name of an installed processor ({names}), never code.", param=param
        )
    top_k = defaults.top_k if request.top_k is None else request.top_k
    ends = () if request.ignore_eos and not wanted.grammar else defaults.eos_token_ids  # a grammar has an end
    is_ranked = (request.best_of or 0) > request.n
    return SamplingParams(
        seed=request.seed or 0,
        max_tokens=1,
        temperature=defaults.temperature if request.temperature is None else request.temperature,
        top_k=top_k if 0 < top_k < defaults.vocab_size else 0,
        top_p=defaults.top_p if request.top_p is None else request.top_p,
        min_p=defaults.min_p if request.min_p is None else request.min_p,
        presence_penalty=request.presence_penalty,
        frequency_penalty=request.frequency_penalty,
        repetition_penalty=request.repetition_penalty or defaults.repetition_penalty,
        logit_bias=request.logit_bias | dict.fromkeys(wanted.banned, -1e4),
        allowed_token_ids=tuple(set(request.allowed_token_ids or ())),
        processors=tuple(request.logits_processors),
        custom_params=msgspec.json.encode(request.custom_params).decode(),
        min_tokens=min(request.min_tokens, 1 << 30),
        stop_token_ids=(*request.stop_token_ids, *ends),
        logprobs=0 if is_ranked and wanted.logprobs is None else wanted.logprobs,
        prompt_logprobs=wanted.prompt_logprobs,
    )


def _truncated(prompt: list[int], request: GenerationRequest, model: ServedModel) -> list[int]:
    if (keep := request.truncate_prompt_tokens) == -1:
        keep = max(1, model.max_model_len - (request.max_completion_tokens or request.max_tokens or 1))
    return prompt[-keep:] if keep else prompt


def _max_tokens(request: GenerationRequest, model: ServedModel, length: int, wanted: PromptInputs) -> int:
    room = model.max_model_len - length
    if room < 1:
        raise _too_long(model, f"the prompt has {length}; shorten it", wanted.param)
    name = "max_completion_tokens" if request.max_completion_tokens else "max_tokens"
    asked: int | None = getattr(request, name)
    if asked and asked > room:
        name = request.sent_as(name)
        raise _too_long(model, f"the prompt has {length} and {name} is {asked}; lower it to {room}", name)
    if request.use_beam_search and asked is None:
        room = min(room, room_for_beams(request, model, length))
    most = min(max(wanted.default_max_tokens or room, request.min_tokens), room) if asked is None else asked
    if request.min_tokens > most:
        raise ApiError(400, f"min_tokens must be at most {most}.", param=request.sent_as("min_tokens"))
    return max(1, most)


def _too_long(model: ServedModel, detail: str, param: str) -> ApiError:
    message = f"This model's maximum context length is {model.max_model_len} tokens, but {detail}."
    return ApiError(400, message, param=param, code="context_length_exceeded")


def check_ids(token_ids: Collection[int], text: ModelText, param: str) -> None:
    size = text.assets.vocab_size
    if token_ids and not 0 <= min(token_ids) <= max(token_ids) < size:
        raise ApiError(400, f"{param}: token ids must be from 0 to {size - 1}.", param=param)
