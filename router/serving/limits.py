"""The limits on a request's total size, which grows with its number of choices."""

from baton.router.errors import ApiError
from baton.router.serving.params import GenerationParams

MAX_PROMPT_TOKENS = 3_000_000
"""The most tokens in all of a request's prompts together, before they are truncated."""
MAX_PROMPT_CHARACTERS = 16_000_000
MAX_PROMPT_LOGPROBS = 2_000_000
MAX_ALTERNATIVES_IN_ALL = 20_000_000
MAX_REPEATED_TOKENS = 10_000_000
MAX_TOKEN_LIST_ENTRIES = 1_000_000
MAX_COPIED_BYTES = 32 << 20
LOGPROB_BYTES, TOKEN_BYTES = 300, 20
"""Roughly the memory that one logprob and one token take in a router while a reply is rendered."""


def check_copies(params: GenerationParams, jobs: int, ids: int, size: int) -> None:
    """Each job takes its own copy of `ids` allowed or biased tokens, and of `size` bytes of grammar and parameters."""
    if jobs * ids > MAX_TOKEN_LIST_ENTRIES:
        param = "allowed_token_ids" if params.allowed_token_ids else "logit_bias"
        raise _too_large(f"Choices times the tokens in {param}", jobs * ids, MAX_TOKEN_LIST_ENTRIES, param)
    if jobs > 1 and jobs * size > MAX_COPIED_BYTES:
        raise _too_large("Choices times the bytes of grammar and custom_params", jobs * size, MAX_COPIED_BYTES, "n")


def bytes_for_prompts(params: GenerationParams, prompt_tokens: int, alternatives: int | None) -> int:
    """Returns the memory that the reply needs to echo the prompts, or to give their logprobs, in each choice."""
    repeated = params.choices * prompt_tokens
    if alternatives is not None:
        if (scores := repeated * (1 + alternatives)) > MAX_PROMPT_LOGPROBS:
            param = "logprobs" if params.prompt_logprobs is None else "prompt_logprobs"
            raise _too_large("Choices times prompt tokens times logprobs", scores, MAX_PROMPT_LOGPROBS, param)
        return scores * LOGPROB_BYTES
    if not (params.return_token_ids or getattr(params, "echo", False)):
        return 0
    if repeated > MAX_REPEATED_TOKENS:
        raise _too_large("Choices times the prompt tokens to repeat", repeated, MAX_REPEATED_TOKENS, "n")
    return repeated * TOKEN_BYTES


def check_alternatives(params: GenerationParams, jobs: int, alternatives: int | None) -> None:
    """Most answers end long before `max_tokens`, so this limit is high. The tenant's memory bounds the rest."""
    asked = max(params.max_completion_tokens or params.max_tokens or 0, params.min_tokens)
    if not params.stream and (total := jobs * asked * (alternatives or 0)) > MAX_ALTERNATIVES_IN_ALL:
        what, param = "Outside a stream, choices times max_tokens times alternatives", params.sent_as("max_tokens")
        raise _too_large(what, total, MAX_ALTERNATIVES_IN_ALL, param)


def too_many_tokens(param: str) -> ApiError:
    message = f"{param} has over {MAX_PROMPT_TOKENS:,} tokens or {MAX_PROMPT_CHARACTERS:,} characters; shorten it."
    return ApiError(400, message, param=param, code="context_length_exceeded")


def _too_large(what: str, size: int, most: int, param: str) -> ApiError:
    message = f"{what} is {size:,}, and may be {most:,}; lower one of them."
    return ApiError(400, message, param=param, code="request_too_large")
