"""Errors in the shape that Anthropic's clients read."""

from baton.router.errors import ApiError
from baton.router.validation import Json
from baton.runtime.logs import REQUEST_ID

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


def is_messages_path(path: str) -> bool:
    return f"{path.removeprefix('/v1')}/".startswith("/messages/")


def error_body(error: ApiError) -> Json:
    kind = _TYPES.get(error.status, "api_error" if error.status >= 500 else "invalid_request_error")
    # Agents look for these words, and then compact their conversation.
    message = f"prompt is too long: {error.message}" if error.code == "context_length_exceeded" else error.message
    return {"type": "error", "error": {"type": kind, "message": message}, "request_id": REQUEST_ID.get()}
