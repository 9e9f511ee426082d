"""The route table."""

import secrets
from importlib.metadata import version

from fastapi import APIRouter, Depends, FastAPI, Request
from fastapi.responses import JSONResponse, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from router.api import chat, completions
from router.api.inference import Inference
from router.api.rendering import Json
from router.errors import ApiError
from router.metrics import worker_figures
from router.state import Router


def build_app(router: Router, allowed_origins: tuple[str, ...]) -> ASGIApp:
    app = FastAPI(title="Baton", version=version("baton-serve"), openapi_url=None)

    @app.post("/v1/completions")
    async def complete() -> Response:
        return Inference(router, completions.CompletionRequest, completions.prepare)

    @app.post("/v1/chat/completions")
    async def converse() -> Response:
        return Inference(router, chat.ChatRequest, chat.prepare)

    @app.get("/v1/models")
    async def models(request: Request) -> Json:
        router.access.caller(request.headers)
        cards = [
            {
                "id": m.name,
                "object": "model",
                "created": m.created,
                "owned_by": "baton",
                "max_model_len": m.max_model_len,
            }
            for m in router.fleet.models()
        ]
        return {"object": "list", "data": cards}

    @app.get("/live")
    async def live() -> Json:
        return {"status": "ok"}

    @app.get("/health")
    async def health() -> Json:
        if not router.healthy:
            raise ApiError(503, "The workers are not ready; try again shortly.", code="no_workers")
        return {"status": "ok"}

    @app.get("/version")
    async def release() -> Json:
        return {"version": app.version}

    async def admin_only(request: Request) -> None:
        router.access.require_admin(request.headers)

    # Every route that changes the cluster or shows other users' requests belongs on this one.
    admin = APIRouter(dependencies=[Depends(admin_only)])

    @admin.get("/cluster")
    async def cluster() -> Json:
        workers = [
            {
                **{field: getattr(link.info, field) for field in ("id", "role", "model", "host", "pid", "kernels")},
                "state": link.state,
                **worker_figures(link.load),
            }
            for link in router.fleet.links.values()
        ]
        return {"workers": workers, "queued": len(router.dispatcher)}

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(router.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    app.include_router(admin)
    for kind in (ApiError, HTTPException, Exception):
        app.add_exception_handler(kind, _error_reply)
    if not allowed_origins:
        return _with_request_id(app)
    origins = [origin.rstrip("/").lower() for origin in allowed_origins]
    shown = ["x-request-id", "x-baton-decode-worker", "x-baton-prefill-worker", "retry-after"]
    return _with_request_id(CORSMiddleware(app, origins, ["*"], ["*"], expose_headers=shown))


async def _error_reply(request: Request, error: Exception) -> Response:
    headers: dict[str, str] = {}
    if isinstance(error, HTTPException):
        headers.update(error.headers or {})
        advice = f"use {headers['Allow']}" if "Allow" in headers else "check the path"
        error = ApiError(error.status_code, f"{error.detail}: {request.method} {request.scope['path']}; {advice}.")
    elif not isinstance(error, ApiError):
        error = ApiError(500, "The router failed; its log has the details.")
    return JSONResponse(error.body(), error.status, headers | error.headers)


def _with_request_id(app: ASGIApp) -> ASGIApp:
    """The id only labels the reply. Jobs have ids of their own, so two callers may use the same one."""

    async def labelled(scope: Scope, receive: Receive, send: Send) -> None:
        request_id = Headers(scope=scope).get("x-request-id") or secrets.token_hex(16)

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], (b"x-request-id", request_id.encode("latin-1"))]
            await send(message)

        await app(scope, receive, send_with_id)

    return labelled
