"""The route table."""

import secrets
from collections.abc import Callable
from functools import partial
from importlib.metadata import version

import msgspec
from fastapi import APIRouter, FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, Response
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.middleware.errors import ServerErrorMiddleware
from starlette.middleware.exceptions import ExceptionMiddleware
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from protocol.isolation.threads import on_tenant_thread
from protocol.logs import REQUEST_ID
from router.api import chat, completions, replies, tokenizing
from router.api.bodies import B, Json
from router.api.conversing import Conversing
from router.api.exchange import Exchange, Query, context_for
from router.api.inference import Inference
from router.api.messages import ConversationFields
from router.api.openapi import Documentation
from router.api.operations import operations
from router.api.planning import Context
from router.cluster.fleet import SERVING_ROLES, MediaPool, ServedModel
from router.errors import ApiError
from router.media.perceiving import perceive
from router.media.routes import add_media_routes
from router.media.video_jobs import VideoJobs
from router.responses.background import Background
from router.responses.routes import add_routes
from router.state import Router

_GENERATING: dict[str, Callable[[Router], Response]] = {
    "/completions": lambda router: Inference(router, completions.CompletionRequest, completions.prepare),
    "/chat/completions": Conversing,
}


def _model_routes(router: Router, docs: Documentation) -> tuple[APIRouter, APIRouter]:
    """OpenAI's routes, and the tokenizer's."""
    openai, text = APIRouter(), APIRouter()

    # These two are here for /docs and for 405s. Their requests take the express lane.
    @openai.post("/completions", **docs.of(replies.Completion, completions.CompletionRequest, streams=True))
    async def complete() -> Response:
        return _GENERATING["/completions"](router)

    @openai.post("/chat/completions", **docs.of(replies.ChatCompletion, chat.ChatRequest, streams=True))
    async def converse() -> Response:
        return _GENERATING["/chat/completions"](router)

    @openai.get("/models", **docs.of(replies.Models))
    async def list_models(request: Request) -> Json:
        router.access.caller(request.headers)
        cards = [_card(model, adapter) for model in router.fleet.models() for adapter in (None, *model.adapters())]
        return {"object": "list", "data": cards + list(map(_pool_card, router.fleet.pools(*SERVING_ROLES)))}

    @openai.get("/models/{name:path}", **docs.of(replies.Model))
    async def show_model(request: Request, name: str) -> Json:
        router.access.caller(request.headers)
        if pools := [pool for pool in router.fleet.pools(*SERVING_ROLES) if pool.name == name]:
            return _pool_card(pools[0])
        return _card(*router.fleet.resolve(name))

    async def work_out(kind: type[B], work: Callable[[B, Context], Json], exchange: Exchange) -> bytes:
        body = await exchange.parse(kind)
        context = context_for(router, body)
        if isinstance(body, ConversationFields):
            context = await perceive(router, context, body.attachments, body.fit, body.hears_videos)
        return await on_tenant_thread(lambda: msgspec.json.encode(work(body, context)))

    @text.post("/tokenize", **docs.of(replies.Tokens, tokenizing.TokenizeRequest))
    async def tokenize() -> Response:
        return Query(router, partial(work_out, tokenizing.TokenizeRequest, tokenizing.tokenize))

    @text.post("/detokenize", **docs.of(replies.Text, tokenizing.DetokenizeRequest))
    async def detokenize() -> Response:
        return Query(router, partial(work_out, tokenizing.DetokenizeRequest, tokenizing.detokenize))

    return openai, text


def _card(model: ServedModel, adapter: str | None) -> Json:
    card = {"id": adapter or model.name, "object": "model", "created": model.created, "owned_by": "baton"}
    card |= {"parent": model.name} if adapter else {}
    return card | {"max_model_len": model.max_model_len} | ({"simulated": True} if model.is_simulated else {})


def _pool_card(pool: MediaPool) -> Json:
    return {"id": pool.name, "object": "model", "created": pool.created, "owned_by": "baton", "role": pool.role}


def build_app(
    router: Router, background: Background | None, videos: VideoJobs, allowed_origins: tuple[str, ...]
) -> ASGIApp:
    app = FastAPI(title="Baton", version=version("baton-serve"), redoc_url=None, swagger_ui_oauth2_redirect_url=None)
    openai, text = _model_routes(router, docs := Documentation(app))
    add_routes(openai, router, background, docs)
    add_media_routes(openai, router, videos, docs)
    for routes, documented in ((openai, "/v1"), (text, "")):
        for prefix in ("/v1", ""):
            app.include_router(routes, prefix=prefix, include_in_schema=prefix == documented)
    app.include_router(operations(router, app.version, docs))
    for kind in (ApiError, HTTPException, RequestValidationError, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _error_reply)
    routed = _with_express_lane(app, router)
    if not allowed_origins:
        return _with_request_id(routed)
    origins = [origin.rstrip("/").lower() for origin in allowed_origins]
    shown = ["x-request-id", "x-baton-decode-worker", "x-baton-prefill-worker", "retry-after", "x-should-retry"]
    return _with_request_id(CORSMiddleware(routed, origins, ["*"], ["*"], expose_headers=shown))


def _with_express_lane(app: FastAPI, router: Router) -> ASGIApp:
    """Generation skips FastAPI's routing, which would be a quarter of all that a router adds to a first token."""

    async def generate(scope: Scope, receive: Receive, send: Send) -> None:
        await _GENERATING[scope["path"].removeprefix("/v1")](router)(scope, receive, send)

    express = ServerErrorMiddleware(ExceptionMiddleware(generate, {ApiError: _error_reply}), _error_reply)

    async def choose(scope: Scope, receive: Receive, send: Send) -> None:
        generates = scope["method"] == "POST" and scope["path"].removeprefix("/v1") in _GENERATING
        await (express if generates else app)(scope, receive, send)

    return choose


async def _error_reply(request: Request, error: Exception) -> Response:
    headers: dict[str, str] = {}
    if isinstance(error, HTTPException):
        headers.update(error.headers or {})
        advice = f"use {headers['Allow']}" if "Allow" in headers else "check the path"
        error = ApiError(error.status_code, f"{error.detail}: {request.method} {request.scope['path']}; {advice}.")
    elif isinstance(error, RequestValidationError):
        problem = error.errors()[0]
        error = ApiError(400, f"{problem['loc'][-1]}: {problem['msg']}.", param=problem["loc"][-1])
    elif isinstance(error, ClientDisconnect):
        error = ApiError(400, "The body ended early.")
    elif not isinstance(error, ApiError):
        error = ApiError(500, "The router failed; its log has the details.")
    return JSONResponse(error.body(), error.status, headers | error.headers)


def _with_request_id(app: ASGIApp) -> ASGIApp:
    """The id only labels the reply. Jobs have ids of their own, so two callers may use the same one."""

    async def labelled(scope: Scope, receive: Receive, send: Send) -> None:
        request_id = Headers(scope=scope).get("x-request-id") or secrets.token_hex(16)
        REQUEST_ID.set(request_id)

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], (b"x-request-id", request_id.encode("latin-1"))]
            await send(message)

        await app(scope, receive, send_with_id)

    return labelled
