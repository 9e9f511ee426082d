"""/openapi.json. Routes read their own bodies, so FastAPI has to be told what those are."""

from typing import Any

from fastapi import FastAPI
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from baton.router.apis.replies import Error
from baton.router.http.dialects import DIALECTS, Alias
from baton.router.validation import Json, RequestBody

_PLACE = "#/components/schemas/{model}"


class OpenApiDocs:
    def __init__(self, app: FastAPI) -> None:
        self._models: dict[type[BaseModel], None] = {Error: None}
        self._generate = app.openapi
        app.openapi = self._describe  # type: ignore[method-assign]  # FastAPI's own way to extend it

    def of(
        self,
        reply: type[BaseModel] | str,
        body: type[RequestBody] | None = None,
        streams: bool = False,
        has_form: bool = False,
        status: int = 200,
    ) -> dict[str, Any]:
        """Returns the arguments for a route's decorator. A reply that is a file is given by its media type."""
        content: Json = {reply: {}} if isinstance(reply, str) else self._json(reply)
        content |= {"text/event-stream": {}} if streams else {}
        failure = {"description": "An error", "content": self._json(Error)}
        extra: Json = {
            "responses": {str(status): {"content": content}, "default": failure},
            "security": [{}, {"key": []}],
        }
        if body:
            taken = self._json(body)
            taken |= {"multipart/form-data": taken["application/json"]} if has_form else {}
            extra["requestBody"] = {"required": True, "content": taken}
        return {"openapi_extra": extra, "response_model": None}

    def _json(self, model: type[BaseModel]) -> Json:
        self._models[model] = None
        return {"application/json": {"schema": {"$ref": _PLACE.format(model=model.__name__)}}}

    def _describe(self) -> Json:
        document = self._generate()
        components = document.setdefault("components", {})
        if "securitySchemes" not in components:  # FastAPI keeps the document, so this is done once
            schemas = models_json_schema([(model, "validation") for model in self._models], ref_template=_PLACE)[1]
            components.setdefault("schemas", {}).update(schemas["$defs"])
            components["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
            for model in self._models:
                if issubclass(model, RequestBody):
                    _add_aliases(components["schemas"][model.__name__]["properties"])
        return document


def _add_aliases(properties: Json) -> None:
    for name, row in DIALECTS.items():
        if isinstance(row, Alias) and row.target.partition(".")[0] in properties:
            properties.setdefault(name, {"description": f"Another name for `{row.target}`."})
