"""/ui. The files hold no data: the page asks for that with its user's keys."""

from importlib.resources import files

from fastapi import APIRouter
from fastapi.responses import Response

from baton.router.errors import ApiError

_PARTS = {"style.css": "text/css"} | {
    f"{name}.js": "text/javascript" for name in ("main", "page", "pools", "requests", "chat")
}
_HEADERS = {
    "content-security-policy": "default-src 'self'; img-src data:; frame-ancestors 'none'; form-action 'none'",
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}


def _file(name: str, kind: str) -> Response:
    return Response((files("baton.router") / "ui" / name).read_bytes(), headers=_HEADERS, media_type=kind)


def add_ui_routes(routes: APIRouter) -> None:
    @routes.get("/ui", include_in_schema=False)
    async def page() -> Response:
        return _file("index.html", "text/html")

    @routes.get("/ui/{name}", include_in_schema=False)
    async def part(name: str) -> Response:
        if name not in _PARTS:
            raise ApiError(404, "There is no such file; open /ui.")
        return _file(name, _PARTS[name])
