"""The web pages: /, /ui and /docs. Their files hold no data, and load nothing from other sites."""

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


def _file(name: str) -> Response:
    folder = files("fastapi_swagger.resources") if name in _SWAGGER_FILES else files("baton.router") / "ui"
    kind = _TYPES.get(PurePath(name).suffix)
    if not (kind and name in (each.name for each in folder.iterdir())):
        raise ApiError(404, "There is no such file; open /ui or /docs.")
    return Response((folder / name).read_bytes(), headers=_HEADERS, media_type=kind)


def page_routes(version: str) -> APIRouter:
    routes = APIRouter(include_in_schema=False)

    @routes.api_route("/", methods=["GET", "HEAD"])
    async def home(request: Request) -> Response:
        if "text/html" in request.headers.get("accept", ""):
            reply = _file("home.html")
        else:
            reply = JSONResponse({"name": "Baton", "version": version, "api": "/v1", "ui": "/ui", "docs": "/docs"})
        reply.headers["vary"] = "accept"
        return reply

    @routes.api_route("/ui", methods=["GET", "HEAD"])
    async def dashboard() -> Response:
        return _file("index.html")

    @routes.api_route("/docs", methods=["GET", "HEAD"])
    async def api_reference() -> Response:
        return _file("docs.html")

    @routes.get("/ui/{name}")
    async def part(name: str) -> Response:
        return _file(name)

    return routes
