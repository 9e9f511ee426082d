"""The errors that clients see, in OpenAI's error format."""

from typing import Any

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class ApiError(Exception):
    """An error with its HTTP status. Its message should tell the client what to change.

    `param` names the request field at fault, and `code` is a stable identifier for programs.
    """

    def __init__(self, status: int, message: str, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.message = message
        self.param = param
        self.code = code

    @property
    def headers(self) -> dict[str, str]:
        if self.status == 401:
            return {"www-authenticate": "Bearer"}
        if self.status == 408:
            return {"connection": "close"}
        if self.code in ("worker_failed", "aborted"):
            # This request may be what kills the workers, and clients would otherwise send it again.
            return {"x-should-retry": "false"}
        return {"retry-after": "1"} if self.status in (429, 503) else {}

    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "server_error" if self.status >= 500 else "invalid_request_error")
        return {"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}}


def queue_full() -> ApiError:
    return ApiError(429, "Every worker is busy and the queue is full; try again later.", code="queue_full")


def stayed_busy() -> ApiError:
    return ApiError(429, "Every worker stayed busy; try again later.", code="queue_timeout")


def no_worker_came() -> ApiError:
    return ApiError(503, "No worker came to take the request; try again.", code="no_workers")


def shutting_down() -> ApiError:
    return ApiError(503, "The router is shutting down; send the request again.", code="shutting_down")


def router_failed() -> ApiError:
    return ApiError(500, "The router failed; its log has the details.")


def aborted() -> ApiError:
    return ApiError(500, "An operator ended the request.", code="aborted")
