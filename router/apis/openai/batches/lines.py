"""Serves a line of a batch with the handler of its endpoint, so that it gets the very reply that a client would."""

from collections.abc import Callable

import msgspec

from baton.router.apis.openai.handlers import ChatHandler, CompletionHandler
from baton.router.apis.openai.pooling.embeddings import EmbeddingHandler
from baton.router.apis.openai.responses.create import CreateResponseHandler
from baton.router.errors import ApiError
from baton.router.http.handler import RequestHandler
from baton.router.http.state import AppState
from baton.router.tenancy import Caller

HANDLERS: dict[str, Callable[[AppState], RequestHandler]] = {
    "/v1/chat/completions": ChatHandler,
    "/v1/completions": CompletionHandler,
    "/v1/embeddings": EmbeddingHandler,
    "/v1/responses": lambda app_state: CreateResponseHandler(app_state, None),
}
_OFF = (b"", b"null", b"false", b"[]", b'["text"]')


class _NotInBatches(msgspec.Struct):
    """A line may be run more than once before its result is saved, so it must change nothing. Media do not yield."""

    stream: msgspec.Raw = msgspec.Raw()
    background: msgspec.Raw = msgspec.Raw()
    conversation: msgspec.Raw = msgspec.Raw()
    modalities: msgspec.Raw = msgspec.Raw()


async def answer_line(app_state: AppState, caller: Caller, endpoint: str, body: bytes, model: str | None) -> bytes:
    try:
        fields = msgspec.json.decode(body, type=_NotInBatches)
    except msgspec.DecodeError:
        raise ApiError(400, "The line's body must be a JSON object.", param="body", code="invalid_json") from None
    for name, value in msgspec.structs.asdict(fields).items():
        if b"".join(bytes(value).split()) not in _OFF:
            raise ApiError(400, f"{name} cannot be used in a batch.", param=name, code="unsupported_parameter")
    return await HANDLERS[endpoint](app_state).answer(caller, body, model)
