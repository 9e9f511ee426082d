"""/openapi.json. Routes read their own bodies, so FastAPI has to be told what those are."""

from typing import Any

from fastapi import FastAPI
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from baton.protocol.workers import ModelTask
from baton.router.apis.examples import EXAMPLES, Example
from baton.router.apis.replies import Error
from baton.router.cluster.worker_registry import WorkerRegistry
from baton.router.http.dialects import DIALECTS, Alias
from baton.router.validation import Json, RequestBody

TEXT, RESPONSES, MESSAGES, EMBEDDINGS, BATCHES = "Text", "Responses", "Messages", "Embeddings", "Batches"
MEDIA, HEALTH, ADMIN = "Media", "Health and metrics", "Admin"
_SECTIONS = {
    TEXT: ("Completions, chat, models and the tokenizer", "key"),
    RESPONSES: ("OpenAI's Responses and Conversations APIs", "key"),
    MESSAGES: ("Anthropic's Messages API", "key"),
    EMBEDDINGS: ("Embeddings and reranking. Each needs a model of its kind.", "key"),
    BATCHES: ("OpenAI's Files and Batch APIs", "key"),
    MEDIA: ("Speech, images and video. Each needs a pool of its own.", "key"),
    HEALTH: ("These need no key.", "admin_key"),
    ADMIN: ("These inspect and change the whole cluster.", "admin_key"),
}
"""Each tag's description, and the key that /docs sends to its routes."""
_KEYS = {"key": "An API key, if the router has any", "admin_key": "The router's `--admin-key`, if it has one"}
_INTRODUCTION = """An OpenAI-compatible server that splits prefill from decode.

Open a route and press **Execute** to send its example. If the router has keys, enter them under **Authorize** first.
The [dashboard](ui) shows the workers, and where each request's time went."""
_PLACE = "#/components/schemas/{model}"


def _json(model: type[BaseModel]) -> Json:
    return {"application/json": {"schema": {"$ref": _PLACE.format(model=model.__name__)}}}


ERROR_REPLY: dict[int | str, Json] = {"default": {"description": "An error", "content": _json(Error)}}


class OpenApiDocs:
    """A route's docstring is its summary, a blank line and its description."""

    def __init__(self, app: FastAPI, worker_registry: WorkerRegistry) -> None:
        self._models: dict[type[BaseModel], None] = {Error: None}
        self._worker_registry = worker_registry
        self._generate = app.openapi
        app.openapi = self._describe  # type: ignore[method-assign]  # FastAPI's own way to extend it

    def of(
        self,
        reply: type[BaseModel] | str,
        body: type[RequestBody] | None = None,
        streams: bool = False,
        status: int = 200,
        error: type[BaseModel] | None = None,
    ) -> dict[str, Any]:
        """Returns the arguments for a route's decorator. A reply that is a file is given by its media type."""
        self._models |= {model: None for model in (reply, body, error) if isinstance(model, type)}
        content: Json = {reply: {}} if isinstance(reply, str) else _json(reply)
        content |= {"text/event-stream": {}} if streams else {}
        extra: Json = {"responses": {str(status): {"content": content}}}
        if error:  # FastAPI merges this into the usual error's entry, whose reference it replaces.
            extra["responses"]["default"] = {"content": _json(error)}
        if body:
            extra["requestBody"] = {"required": True, "content": _json(body)}
        return {"openapi_extra": extra, "response_model": None}

    def _describe(self) -> Json:
        document = self._generate()
        if "tags" not in document:  # FastAPI keeps the document, so this is done once
            self._add_schemas(document.setdefault("components", {}))
            _add_sections(document)
        self._add_examples(document["paths"])
        return document

    def _add_schemas(self, components: Json) -> None:
        schemas = models_json_schema([(model, "validation") for model in self._models], ref_template=_PLACE)[1]
        components.setdefault("schemas", {}).update(schemas["$defs"])
        for model in self._models:
            if issubclass(model, RequestBody):
                _add_aliases(components["schemas"][model.__name__]["properties"])

    def _add_examples(self, paths: Json) -> None:
        """The examples name models that are being served now. `/metrics` also gives those names without a key."""
        registry = self._worker_registry

        def models_for(task: ModelTask) -> list[str]:
            return sorted(model.name for model in registry.models() if model.task == task)

        for path, example in EXAMPLES.items():
            names = [pool.name for pool in registry.pools(example.role)] if example.role else models_for(example.task)
            named = example._replace(body=({"model": names[0]} if names and example.names_model else {}) | example.body)
            content = paths[path]["post"]["requestBody"]["content"]
            content["application/json"]["example"] = named.body
            if example.uploads:
                content["multipart/form-data"] = {"schema": _form_schema(named)}
        (name,) = paths["/v1/models/{name}"]["get"]["parameters"]
        name["example"] = next(iter(models_for("generate")), "")


def _add_sections(document: Json) -> None:
    document["info"]["description"] = _INTRODUCTION
    document["tags"] = [{"name": name, "description": description} for name, (description, _) in _SECTIONS.items()]
    document["components"]["securitySchemes"] = {
        name: {"type": "http", "scheme": "bearer", "description": description} for name, description in _KEYS.items()
    }
    for operations in document["paths"].values():
        for operation in operations.values():
            operation["summary"], _, operation["description"] = operation.get("description", "").partition("\n\n")
            operation["security"] = [{}, {_SECTIONS[operation["tags"][0]][1]: []}]


def _form_schema(example: Example) -> Json:
    """Lists only the example's fields and the files, because /docs makes up a value for every field of a form."""
    fields = {name: {"type": "string", "example": str(value)} for name, value in example.body.items()}
    files = {name: {"type": "string", "format": "binary"} for name in example.uploads}
    description = "A form also takes every other field of the JSON body."
    return {"type": "object", "description": description, "properties": fields | files, "additionalProperties": True}


def _add_aliases(properties: Json) -> None:
    for name, row in DIALECTS.items():
        if isinstance(row, Alias) and row.target.partition(".")[0] in properties:
            properties.setdefault(name, {"description": f"Another name for `{row.target}`."})
