"""The reply to a request for a route that Baton does not have."""

from difflib import get_close_matches
from typing import NamedTuple

from fastapi import APIRouter
from fastapi.routing import APIRoute

from baton.router.errors import ApiError

MAX_PATH_LENGTH = 200
_USE_CHAT = "point the client at OpenAI's API, /v1/chat/completions"
_LACKING = {
    "/responses/compact": 'Baton does not compact conversations; send truncation: "auto", or summarize in the client',
    **dict.fromkeys(["/assistants", "/threads"], "Baton has no Assistants API; use /v1/responses"),
    "/pooling": "Baton gives no states of single tokens; use /v1/embeddings",
    "/classify": "Baton serves no classifiers; for a reranker, use /v1/score",
    "/moderations": "Baton does not moderate",
    "/uploads": "Baton takes no uploads in parts; send a batch's file to /v1/files, and media as data URLs",
    "/vector_stores": "Baton has no file search; offer a function that searches, in tools",
    "/fine_tuning": "Baton does not train; load trained weights with /update_weights or /load_lora_adapter",
    "/realtime": "Baton has no Realtime API; use /v1/audio/transcriptions and /v1/audio/speech",
    "/audio/translations": "Baton does not translate speech; use /v1/audio/transcriptions",
    "/images/variations": "Baton makes no variations without a prompt; use /v1/images/edits",
    **dict.fromkeys(["/videos/edits", "/videos/extensions"], "Baton does not edit videos; make one with /v1/videos"),
    "/messages/batches": "Baton does not have Anthropic's Message Batches; use OpenAI's /v1/batches",
    **dict.fromkeys(["/api/chat", "/api/generate", "/api/tags"], f"Baton does not have Ollama's API; {_USE_CHAT}"),
    "/generate": "Baton does not have SGLang's own API; use /v1/completions",
    "/sleep": "to free the workers' memory, use /release_memory",
    "/wake_up": "to take the workers' memory back, use /resume_memory",
    "/reset_prefix_cache": "to empty the prefix caches, use /flush_cache",
}
"""The routes of OpenAI and of other servers that clients ask for, without /v1. Each also covers the paths below it."""


class KnownRoute(NamedTuple):
    method: str
    path: str


def known_routes(routes: APIRouter, prefix: str) -> list[KnownRoute]:
    own = (route for route in routes.routes if isinstance(route, APIRoute))
    return [KnownRoute(method, prefix + route.path_format) for route in own for method in route.methods or ()]


def _advice_for(path: str) -> str | None:
    below = f"{path.removeprefix('/v1')}/"
    return next((advice for known, advice in _LACKING.items() if below.startswith(f"{known}/")), None)


def is_lacking(path: str) -> bool:
    """Whether this is a route of another server that Baton is known not to have."""
    return _advice_for(path) is not None


def no_such_route(method: str, path: str, routes: list[KnownRoute]) -> ApiError:
    path = path[:MAX_PATH_LENGTH]
    if lacking := _advice_for(path):
        advice = f": {lacking}."
    else:
        similar = get_close_matches(path, [route.path for route in routes if route.method == method], n=1, cutoff=0.8)
        advice = f"; did you mean {similar[0]}?" if similar else "."
    return ApiError(404, f"There is no route {method} {path}{advice} /docs lists all routes.", code="route_not_found")
