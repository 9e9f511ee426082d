"""The limits on a request's total size, which its choices multiply."""

from baton.router.apis.openai.generation_request import GenerationRequest
from baton.router.errors import ApiError

MAX_PROMPT_TOKENS = 3_000_000
"""In all of a request's prompts, before they are truncated."""
MAX_PROMPT_CHARACTERS = 16_000_000
MAX_PROMPT_LOGPROBS = 2_000_000
MAX_ALTERNATIVES_IN_ALL = 20_000_000
MAX_REPEATED_TOKENS = 10_000_000
MAX_TOKEN_LIST_ENTRIES = 1_000_000
MAX_COPIED_BYTES = 32 << 20
LOGPROB_BYTES, TOKEN_BYTES = 300, 20
"""About what each takes in a router while its reply is written."""


def check_copies(request: GenerationRequest, jobs: int, ids: int, size: int) -> None:
    """Each job takes its own copy of `ids` allowed or biased tokens, and of `size` bytes of grammar and parameters."""
    if jobs * ids > MAX_TOKEN_LIST_ENTRIES:
        param = "allowed_token_ids" if request.allowed_token_ids else "logit_bias"
        raise _too_large(f"Choices times the tokens in {param}", jobs * ids, MAX_TOKEN_LIST_ENTRIES, param)
    if jobs > 1 and jobs * size > MAX_COPIED_BYTES:
        raise _too_large("Choices times the bytes of grammar and custom_params", jobs * size, MAX_COPIED_BYTES, "n")


def bytes_for_prompts(request: GenerationRequest, prompt_tokens: int, alternatives: int | None) -> int:
    """What the reply takes for repeating or scoring the prompts in each choice."""
    repeated = request.choices * prompt_tokens
    if alternatives is not None:
        if (scores := repeated * (1 + alternatives)) > MAX_PROMPT_LOGPROBS:
            param = "logprobs" if request.prompt_logprobs is None else "prompt_logprobs"
            raise _too_large("Choices times prompt tokens times logprobs", scores, MAX_PROMPT_LOGPROBS, param)
        return scores * LOGPROB_BYTES
    if not (request.return_token_ids or getattr(request, "echo", False)):
        return 0
    if repeated > MAX_REPEATED_TOKENS:
        raise _too_large("Choices times the prompt tokens to repeat", repeated, MAX_REPEATED_TOKENS, "n")
    return repeated * TOKEN_BYTES


def check_alternatives(request: GenerationRequest, jobs: int, alternatives: int | None) -> None:
    """Most answers end long before `max_tokens`, so this limit is high. The tenant's memory bounds the rest."""
    asked = max(request.max_completion_tokens or request.max_tokens or 0, request.min_tokens)
    if not request.stream and (total := jobs * asked * (alternatives or 0)) > MAX_ALTERNATIVES_IN_ALL:
        what, param = "Outside a stream, choices times max_tokens times alternatives", request.sent_as("max_tokens")
        raise _too_large(what, total, MAX_ALTERNATIVES_IN_ALL, param)


def too_many_tokens(param: str) -> ApiError:
    message = f"{param} has over {MAX_PROMPT_TOKENS:,} tokens or {MAX_PROMPT_CHARACTERS:,} characters; shorten it."
    return ApiError(400, message, param=param, code="context_length_exceeded")


def _too_large(what: str, size: int, most: int, param: str) -> ApiError:
    message = f"{what} is {size:,}, and may be {most:,}; lower one of them."
    return ApiError(400, message, param=param, code="request_too_large")
