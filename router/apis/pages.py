"""The web pages: /, /ui and /docs. Their files hold no data, and load nothing from other sites."""

from functools import cache
from hashlib import sha256
from importlib.resources import files
from pathlib import PurePath

from fastapi import APIRouter, Request
from fastapi.responses import JSONResponse, Response

from baton.router.errors import ApiError

_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_SWAGGER_FILES = ("swagger-ui-bundle.js", "swagger-ui.css")
_HEADERS = {
    "content-security-policy": (
        "default-src 'self'; img-src data:; base-uri 'none'; frame-ancestors 'none'; form-action 'none'"
    ),
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}


@cache
def _content_and_tag(name: str) -> tuple[bytes, str]:
    folder = files("fastapi_swagger.resources") if name in _SWAGGER_FILES else files("baton.router") / "ui"
    if PurePath(name).suffix not in _TYPES or name not in (each.name for each in folder.iterdir()):
        raise ApiError(404, "There is no such file; open /ui or /docs.")
    content = (folder / name).read_bytes()
    return content, f'"{sha256(content).hexdigest()[:32]}"'


def _file(name: str, request: Request) -> Response:
    content, tag = _content_and_tag(name)
    headers = _HEADERS | {"etag": tag}
    if tag in request.headers.get("if-none-match", ""):
        return Response(status_code=304, headers=headers)
    return Response(content, headers=headers, media_type=_TYPES[PurePath(name).suffix])


def page_routes(version: str) -> APIRouter:
    routes = APIRouter(include_in_schema=False)

    @routes.api_route("/", methods=["GET", "HEAD"])
    async def home(request: Request) -> Response:
        if "text/html" in request.headers.get("accept", ""):
            reply = _file("home.html", request)
        else:
            reply = JSONResponse({"name": "Baton", "version": version, "api": "/v1", "ui": "/ui", "docs": "/docs"})
        reply.headers["vary"] = "accept"
        return reply

    @routes.api_route("/ui", methods=["GET", "HEAD"])
    async def dashboard(request: Request) -> Response:
        return _file("index.html", request)

    @routes.api_route("/docs", methods=["GET", "HEAD"])
    async def api_reference(request: Request) -> Response:
        return _file("docs.html", request)

    @routes.get("/ui/{name}")
    async def part(name: str, request: Request) -> Response:
        return _file(name, request)

    return routes
