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

from baton.router.apis import replies
from baton.router.apis.admin.routes import admin_routes
from baton.router.apis.anthropic.errors import error_body, is_messages_path
from baton.router.apis.anthropic.routes import MessagesHandler, add_message_routes
from baton.router.apis.openai import chat, completions, tokenize
from baton.router.apis.openai.batches.routes import add_batch_routes
from baton.router.apis.openai.handlers import ChatHandler, CompletionHandler
from baton.router.apis.openai.media.routes import add_media_routes
from baton.router.apis.openai.messages import ConversationFields
from baton.router.apis.openai.pooling.embeddings import EmbeddingHandler
from baton.router.apis.openai.pooling.routes import add_pooling_routes
from baton.router.apis.openai.pooling.scores import RerankHandler
from baton.router.apis.openai.responses.conversation_routes import add_conversation_routes
from baton.router.apis.openai.responses.routes import add_response_routes
from baton.router.apis.openapi import BATCHES, EMBEDDINGS, ERROR_REPLY, MEDIA, MESSAGES, RESPONSES, TEXT, OpenApiDocs
from baton.router.apis.pages import page_routes
from baton.router.apis.unknown_routes import KnownRoute, is_lacking, known_routes, no_such_route
from baton.router.cluster.worker_registry import SERVING_ROLES, MediaPool, ServedModel
from baton.router.errors import ApiError, router_failed
from baton.router.http.handler import QueryHandler, RequestHandler
from baton.router.http.state import AppState
from baton.router.jobs.batches import Batches
from baton.router.jobs.runner import JobRunner
from baton.router.jobs.video import VideoJobs
from baton.router.serving.core import ALL_TASKS
from baton.router.serving.preparation import ModelContext
from baton.router.validation import B, Json
from baton.runtime.isolation.threads import on_tenant_thread
from baton.runtime.logs import REQUEST_ID

_GENERATING: dict[str, Callable[[AppState], Response]] = {
    "/completions": CompletionHandler,
    "/chat/completions": ChatHandler,
    "/messages": MessagesHandler,
    "/embeddings": EmbeddingHandler,
    "/v2/rerank": RerankHandler,  # Cohere's clients ask for this path.
}


def _model_routes(app_state: AppState, docs: OpenApiDocs) -> tuple[APIRouter, APIRouter]:
    """Returns OpenAI's text routes, and the tokenizer's routes."""
    openai, text = APIRouter(tags=[TEXT]), APIRouter(tags=[TEXT])

    # These two are here for /docs and for 405s. Their requests take the fast path below.
    @openai.post("/completions", **docs.of(replies.Completion, completions.CompletionRequest, streams=True))
    async def complete() -> Response:
        """Complete a prompt

        OpenAI's completions. The prompt is text or token ids, and no chat template is applied. With `stream`, the reply
        is server-sent events.
        """
        return _GENERATING["/completions"](app_state)

    @openai.post("/chat/completions", **docs.of(replies.ChatCompletion, chat.ChatRequest, streams=True))
    async def chat_complete() -> Response:
        """Answer a chat

        OpenAI's chat completions, with tools, structured output, reasoning and media. With `stream`, the reply is
        server-sent events.
        """
        return _GENERATING["/chat/completions"](app_state)

    @openai.get("/models", **docs.of(replies.Models))
    async def list_models(request: Request) -> Json:
        """List the models

        Gives the language models, LoRA adapters and media models that the workers serve.
        """
        caller, registry = app_state.access.caller(request.headers), app_state.worker_registry
        usable = [
            (model, adapter)
            for model in registry.models()
            for adapter in (None, *model.adapters())
            if caller.may_use(*model.names(adapter))
        ]
        cards = [_card(model, adapter) for model, adapter in usable]
        bases = (model for model, adapter in usable if adapter is None)
        cards += [_card(model, None) | {"id": alias} for model in bases for alias in model.aliases]
        cards += [_pool_card(pool) for pool in registry.pools(*SERVING_ROLES) if caller.may_use(pool.name)]
        return {"object": "list", "data": cards}

    @openai.get("/models/{name:path}", **docs.of(replies.Model))
    async def show_model(request: Request, name: str) -> Json:
        """Get a model

        Gives one entry of `/v1/models`, by its id.
        """
        caller = app_state.access.caller(request.headers)
        if pools := [pool for pool in app_state.worker_registry.pools(*SERVING_ROLES) if pool.name == name]:
            caller.require_model(name)
            return _pool_card(pools[0])
        context = app_state.core.resolve(name, caller)
        return _card(context.model, context.adapter)

    async def compute(kind: type[B], work: Callable[[B, ModelContext], Json], handler: RequestHandler) -> bytes:
        body = await handler.parse(kind)
        context = handler.resolve(body, ALL_TASKS)
        if isinstance(body, ConversationFields):
            context = await app_state.core.mm_preprocess(context, body.mm_inputs, handler.caller)
        return await on_tenant_thread(lambda: msgspec.json.encode(work(body, context)))

    @text.post("/tokenize", name="tokenize", **docs.of(replies.Tokens, tokenize.TokenizeRequest))
    async def tokenize_text() -> Response:
        """Turn text into tokens

        Tokenizes a `prompt`, or `messages` with the chat template. A prompt that is too long to run is still counted.
        """
        return QueryHandler(app_state, partial(compute, tokenize.TokenizeRequest, tokenize.tokenize))

    @text.post("/detokenize", name="detokenize", **docs.of(replies.Text, tokenize.DetokenizeRequest))
    async def detokenize_tokens() -> Response:
        """Turn tokens into text

        Decodes token ids with the model's tokenizer.
        """
        return QueryHandler(app_state, partial(compute, tokenize.DetokenizeRequest, tokenize.detokenize))

    return openai, text


def _card(model: ServedModel, adapter: str | None) -> Json:
    card = {"id": adapter or model.name, "object": "model", "created": model.created, "owned_by": "baton"}
    card |= {} if model.task == "generate" else {"task": model.task}
    card |= {"parent": model.name} if adapter else {}
    return card | {"max_model_len": model.max_model_len} | ({"simulated": True} if model.is_simulated else {})


def _pool_card(pool: MediaPool) -> Json:
    return {"id": pool.name, "object": "model", "created": pool.created, "owned_by": "baton", "role": pool.role}


def build_app(
    app_state: AppState,
    background: JobRunner | None,
    videos: VideoJobs,
    batches: Batches | None,
    allowed_origins: tuple[str, ...],
) -> ASGIApp:
    app = FastAPI(title="Baton", version=version("baton-serve"), docs_url=None, redoc_url=None, responses=ERROR_REPLY)
    openai, text = _model_routes(app_state, docs := OpenApiDocs(app, app_state.worker_registry))
    add_response_routes(responses := APIRouter(tags=[RESPONSES]), app_state, background, docs)
    add_conversation_routes(responses, app_state, docs)
    add_batch_routes(batch := APIRouter(tags=[BATCHES]), app_state, batches, docs)
    add_media_routes(media := APIRouter(tags=[MEDIA]), app_state, videos, docs)
    add_pooling_routes(pooling := APIRouter(tags=[EMBEDDINGS]), app_state, docs)
    add_message_routes(messages := APIRouter(tags=[MESSAGES]), app_state, docs)
    known: list[KnownRoute] = []
    for routes in (openai, text, responses, messages, pooling, batch, media):
        documented = "" if routes is text else "/v1"
        known += known_routes(routes, documented)
        for prefix in ("/v1", ""):
            app.include_router(routes, prefix=prefix, include_in_schema=prefix == documented)
    for routes in (*admin_routes(app_state, app.version, docs), page_routes(app.version)):
        known += known_routes(routes, "")
        app.include_router(routes)
    app.state.known_routes = known
    for kind in (ApiError, HTTPException, RequestValidationError, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _error_reply)
    routed = _with_fast_path(app, app_state)
    if not allowed_origins:
        return _with_request_id(routed)
    origins = [origin.rstrip("/").lower() for origin in allowed_origins]
    shown = ["x-request-id", "x-baton-decode-worker", "x-baton-prefill-worker", "retry-after", "x-should-retry"]
    shown += [
        f"x-ratelimit-{name}-{unit}" for name in ("limit", "remaining", "reset") for unit in ("requests", "tokens")
    ]
    return _with_request_id(CORSMiddleware(routed, origins, ["*"], ["*"], expose_headers=shown))


def _with_fast_path(app: FastAPI, app_state: AppState) -> ASGIApp:
    """Generation skips FastAPI's routing, which would be a quarter of all that a router adds to a first token."""

    async def generate(scope: Scope, receive: Receive, send: Send) -> None:
        await _GENERATING[scope["path"].removeprefix("/v1")](app_state)(scope, receive, send)

    fast_path = ServerErrorMiddleware(ExceptionMiddleware(generate, {ApiError: _error_reply}), _error_reply)

    async def choose(scope: Scope, receive: Receive, send: Send) -> None:
        generates = scope["method"] == "POST" and scope["path"].removeprefix("/v1") in _GENERATING
        await (fast_path if generates else app)(scope, receive, send)

    return choose


async def _error_reply(request: Request, error: Exception) -> Response:
    headers: dict[str, str] = {}
    method, path = request.method, request.scope["path"]
    if isinstance(error, HTTPException):
        # A path such as /v1/responses/compact matches another method's route only because any word passes for an id.
        if error.status_code == 404 or (request.path_params and is_lacking(path)):
            error = no_such_route(method, path, request.app.state.known_routes)
        else:
            headers.update(error.headers or {})
            advice = f"use {headers['Allow']}" if "Allow" in headers else "check the request"
            error = ApiError(error.status_code, f"{error.detail}: {method} {path}; {advice}.")
    elif isinstance(error, RequestValidationError):
        problem = error.errors()[0]
        error = ApiError(400, f"{problem['loc'][-1]}: {problem['msg']}.", param=problem["loc"][-1])
    elif isinstance(error, ClientDisconnect):
        error = ApiError(400, "The body ended early.")
    elif not isinstance(error, ApiError):
        error = router_failed()
    body = error_body(error) if is_messages_path(path) else error.body()
    return JSONResponse(body, error.status, headers | error.headers)


def _with_request_id(app: ASGIApp) -> ASGIApp:
    """The id only labels the reply. Jobs have ids of their own, so two callers may use the same one."""

    async def labelled(scope: Scope, receive: Receive, send: Send) -> None:
        request_id = Headers(scope=scope).get("x-request-id") or secrets.token_hex(16)
        REQUEST_ID.set(request_id)

        names = (b"x-request-id", b"request-id") if is_messages_path(scope["path"]) else (b"x-request-id",)

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], *((name, request_id.encode("latin-1")) for name in names)]
            await send(message)

        await app(scope, receive, send_with_id)

    return labelled
