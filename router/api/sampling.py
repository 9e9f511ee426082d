"""The fields that completions and chat share, and how they become jobs."""

import secrets
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, StrictInt

from protocol.jobs import Job, Sampling
from router.answer import Plan
from router.api.bodies import Body
from router.cluster.fleet import ServedModel
from router.errors import ApiError
from router.text.model_text import ModelText

MAX_ALTERNATIVES = 20


def _listed(stop: Any) -> Any:
    stops = [stop] if isinstance(stop, str) else stop
    return [item for item in stops if item != ""] if isinstance(stops, list) else stops


class StreamOptions(Body):
    include_usage: bool = False


class GenerationRequest(Body):
    model: str | None = None
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    n: int = Field(1, ge=1, le=128)
    temperature: float | None = Field(None, ge=0, le=100)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    stop: Annotated[list[Annotated[str, Field(max_length=1000)]], BeforeValidator(_listed)] = Field(
        [], max_length=64, fail_fast=True
    )
    stop_token_ids: list[StrictInt] = Field([], max_length=256, fail_fast=True)
    ignore_eos: bool = False
    cache_salt: str = Field("", max_length=1024)
    priority: int = Field(0, ge=-(2**63), lt=2**63)
    prompt_cache_key: str | None = Field(None, max_length=1024)
    session_id: str | None = Field(None, max_length=1024)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False


def encode(model: ServedModel, text: ModelText, prompt: str, param: str, add_special_tokens: bool) -> list[int]:
    if len(prompt) > model.max_model_len * text.longest_token:  # hopeless, so spare the tokenizer
        raise _too_long(model, f"the prompt has {len(prompt)} characters; shorten it", param)
    return text.encode(prompt, add_special_tokens)


def plan(
    request: GenerationRequest,
    model: ServedModel,
    text: ModelText,
    prompts: list[list[int]],
    *,
    param: str,
    default_max_tokens: int | None,
    logprobs: int | None,
    continues_prompt: bool,
) -> Plan:
    """`param` names the field that the prompts came from."""
    defaults = text.assets
    _check_ids(request.stop_token_ids, defaults.vocab_size, "stop_token_ids")
    top_k = defaults.top_k if request.top_k is None else request.top_k
    jobs = []
    for prompt in prompts:
        if not prompt:
            raise ApiError(400, "The prompt has no tokens; send some text.", param=param)
        max_tokens = _max_tokens(request, model, len(prompt), default_max_tokens, param)
        _check_ids(prompt, defaults.vocab_size, param)
        seed = secrets.randbits(63) if request.seed is None else request.seed
        for choice in range(request.n):
            sampling = Sampling(
                seed=seed,
                choice=choice,
                max_tokens=max_tokens,
                temperature=defaults.temperature if request.temperature is None else request.temperature,
                top_k=top_k if 0 < top_k < defaults.vocab_size else 0,
                top_p=defaults.top_p if request.top_p is None else request.top_p,
                stop_token_ids=(*request.stop_token_ids, *(() if request.ignore_eos else defaults.eos_token_ids)),
                logprobs=logprobs,
            )
            jobs.append(Job("", prompt, sampling, cache_salt=request.cache_salt))
    affinity = request.prompt_cache_key or request.session_id or None
    return Plan(model, text, jobs, request.stop, continues_prompt, request.priority, affinity)


def _max_tokens(request: GenerationRequest, model: ServedModel, length: int, default: int | None, param: str) -> int:
    room = model.max_model_len - length
    if room < 1:
        raise _too_long(model, f"the prompt has {length}; shorten it", param)
    field = "max_completion_tokens" if request.max_completion_tokens else "max_tokens"
    asked: int | None = getattr(request, field)
    if asked and asked > room:
        raise _too_long(model, f"the prompt has {length} and {field} is {asked}; lower it to {room}", field)
    return asked or min(default or room, room)


def _too_long(model: ServedModel, detail: str, param: str) -> ApiError:
    message = f"This model's maximum context length is {model.max_model_len} tokens, but {detail}."
    return ApiError(400, message, param=param, code="context_length_exceeded")


def _check_ids(token_ids: list[int], vocab_size: int, param: str) -> None:
    if token_ids and not 0 <= min(token_ids) <= max(token_ids) < vocab_size:
        raise ApiError(400, f"{param}: token ids must be from 0 to {vocab_size - 1}.", param=param)
