"""The lines of a batch's input file, and those of its output and error files."""

import secrets
from hashlib import sha256
from typing import NamedTuple

import msgspec

from baton.router.errors import ApiError
from baton.router.jobs.files import MAX_LINE_BYTES
from baton.router.jobs.stored_format import encode
from baton.router.validation import Json, without_unicode_line_breaks

MAX_CUSTOM_ID_LENGTH = 512


class _Fields(msgspec.Struct):
    custom_id: str
    body: msgspec.Raw = msgspec.Raw(b"null")
    method: str = "POST"
    url: str | None = None


class InputLine(NamedTuple):
    number: int
    custom_id: str | None
    body: bytes = b""
    problem: ApiError | None = None
    """Why the line is no request."""


class LineReader:
    """Reads the lines of one file, in order. It remembers their ids, to find one that is used again."""

    def __init__(self, endpoint: str) -> None:
        self._endpoint = endpoint
        self._first_uses: dict[bytes, int] = {}

    def read(self, number: int, line: bytes) -> InputLine:
        def bad(custom_id: str | None, code: str, what: str, param: str | None = None) -> InputLine:
            return InputLine(number, custom_id, problem=ApiError(400, f"Line {number} {what}.", param=param, code=code))

        if len(line) > MAX_LINE_BYTES:
            return bad(None, "line_too_large", f"is over the limit of {MAX_LINE_BYTES >> 20} MiB")
        try:
            fields = msgspec.json.decode(line, type=_Fields)
        except msgspec.ValidationError as error:
            return bad(None, "invalid_request", f"is not a request ({str(error)[:200]})")
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            return bad(None, "invalid_json_line", f"is not one JSON object in UTF-8 ({str(error)[:200]})")
        if not 0 < len(custom_id := fields.custom_id) <= MAX_CUSTOM_ID_LENGTH:
            return bad(
                None, "invalid_request", f"needs a custom_id of 1 to {MAX_CUSTOM_ID_LENGTH} characters", "custom_id"
            )
        if (first := self._first_uses.setdefault(sha256(custom_id.encode()).digest()[:16], number)) != number:
            return bad(custom_id, "duplicate_custom_id", f"has the same custom_id as line {first}", "custom_id")
        if fields.method.upper() != "POST":
            return bad(custom_id, "invalid_method", 'needs the method "POST"', "method")
        if fields.url not in (None, self._endpoint):
            return bad(
                custom_id, "mismatched_endpoint", f"needs the batch's endpoint as its url, {self._endpoint}", "url"
            )
        return InputLine(number, custom_id, bytes(fields.body))


class Result(NamedTuple):
    number: int
    text: bytes
    """The line of the output file, or of the error file."""
    is_error: bool
    problem: Json | None = None
    """The entry for the batch's `errors`, if the line itself is at fault."""


def answered(line: InputLine, body: bytes) -> Result:
    return Result(line.number, _result_line(line, 200, body, None), is_error=False)


def failed(line: InputLine, error: ApiError, was_run: bool) -> Result:
    """As at OpenAI, a request that was run has the reply that it got, and any other line has only an `error`."""
    problem = {"code": error.code, "message": error.message[:1000], "param": error.param, "line": line.number}
    text = (
        _result_line(line, error.status, encode(error.body()), None) if was_run else _result_line(line, 0, b"", problem)
    )
    return Result(line.number, text, True, problem if was_run or line.problem else None)


def _result_line(line: InputLine, status: int, body: bytes, error: Json | None) -> bytes:
    id_ = f"batch_req_{secrets.token_hex(12)}"
    response = {"status_code": status, "request_id": id_, "body": msgspec.Raw(body)} if body else None
    text = encode({"id": id_, "custom_id": line.custom_id, "line": line.number, "response": response, "error": error})
    return without_unicode_line_breaks(text) + b"\n"
