"""The admin routes that change what the cluster serves: weights, adapters, memory and caches."""

from collections.abc import Awaitable, Callable
from typing import Annotated, Literal

from fastapi import APIRouter, Request
from pydantic import Field

from baton.protocol.model_spec import MemoryTag, WeightSource
from baton.router.apis import replies
from baton.router.apis.openapi import OpenApiDocs
from baton.router.cluster.worker_registry import ServedModel
from baton.router.errors import ApiError
from baton.router.http.bodies import parse, read_bytes
from baton.router.http.state import AppState
from baton.router.validation import B, Json, RequestBody

_Name = Annotated[str, Field(min_length=1, max_length=256, pattern=r"^[^\x00-\x1f\x7f]+$")]
_Path = Annotated[str, Field(min_length=1, max_length=2048, pattern=r"^[^\x00-\x1f\x7f]+$")]
Handler = Callable[[Request], Awaitable[Json]]
_DONE = {"status": "success"}


class AdminRequest(RequestBody):
    timeout: float = Field(3600, gt=0, le=86400)
    """Seconds for which the call waits for the workers."""


class UpdateWeightsRequest(AdminRequest):
    model_path: _Path
    """A folder that every worker can read, or a Hugging Face name."""
    revision: _Name | None = None
    weight_version: _Name | Annotated[int, Field(ge=0, lt=2**63)] | None = None
    """By default it is the start of the weights' digest."""


class MemoryRequest(AdminRequest):
    tags: list[MemoryTag | Literal["model"]] = []
    """An empty list means both weights and KV cache. `model` is another name for `weights`."""


class UnloadAdapterRequest(AdminRequest):
    lora_name: _Name


class LoadAdapterRequest(UnloadAdapterRequest):
    lora_path: _Path
    revision: _Name | None = None


class AbortRequest(AdminRequest):
    request_id: str = Field("", max_length=256)
    """A reply's `id`, or an `x-request-id`."""
    abort_all: bool = False


def add_weight_routes(admin: APIRouter, app_state: AppState, docs: OpenApiDocs) -> None:
    worker_registry, model_controller = app_state.worker_registry, app_state.model_controller

    def route(path: str, kind: type[RequestBody]) -> Callable[[Handler], Handler]:
        return admin.post(path, **docs.of(replies.Done, kind))

    async def body_of(request: Request, kind: type[B]) -> B:
        body = parse(await read_bytes(request) or b"{}", kind)
        if (body.model_extra or {}).get("weights"):
            raise ApiError(400, "weights is not supported: save a checkpoint, and send model_path.", param="weights")
        app_state.unknown_fields.note(body.model_extra or {})
        return body

    def models(change: AdminRequest) -> list[ServedModel]:
        """Returns the model that the request names, or else all models."""
        return (None if change.model else worker_registry.models()) or [worker_registry.find(change.model)]

    @route("/update_weights", UpdateWeightsRequest)
    async def update_weights(request: Request) -> Json:
        """Swap in new weights

        Loads a checkpoint into every worker of a model, and answers once all are on it. No request mixes two versions.
        Replace `model_path` with a checkpoint of your own.
        """
        update = await body_of(request, UpdateWeightsRequest)
        named = None if update.weight_version is None else str(update.weight_version)
        model, source = worker_registry.find(update.model), WeightSource(update.model_path, update.revision)
        return _DONE | {"weight_version": await model_controller.update_weights(model, source, named, update.timeout)}

    async def set_memory(request: Request, is_released: bool) -> Json:
        change = await body_of(request, MemoryRequest)
        tags: set[MemoryTag] = {"weights" if tag == "model" else tag for tag in change.tags or ("weights", "kv_cache")}
        for model in models(change):
            await model_controller.set_memory(model, tags, is_released, change.timeout)
        return _DONE

    @route("/release_memory", MemoryRequest)
    async def release_memory(request: Request) -> Json:
        """Free the workers' memory

        Frees the weights, the KV cache or both, like vLLM's sleep mode. Running requests finish first. **Nothing is
        served until `/resume_memory`.**
        """
        return await set_memory(request, is_released=True)

    @route("/resume_memory", MemoryRequest)
    async def resume_memory(request: Request) -> Json:
        """Take the memory back

        Allocates what `/release_memory` freed, and reloads the weights from their files.
        """
        return await set_memory(request, is_released=False)

    @route("/flush_cache", AdminRequest)
    @admin.get("/flush_cache", include_in_schema=False)
    async def flush_cache(request: Request) -> Json:
        """Empty the prefix caches

        Drops every cached prefix on every worker. It also answers `GET`.
        """
        for model in models(change := await body_of(request, AdminRequest)):
            await model_controller.flush_cache(model, change.timeout)
        return _DONE

    @route("/abort_request", AbortRequest)
    async def abort_request(request: Request) -> Json:
        """Abort requests

        Ends one request or all of them, on whichever router, with the finish reason `abort`.
        """
        body = await body_of(request, AbortRequest)
        if not (body.request_id or body.abort_all):
            raise ApiError(400, "Send the request's id as rid, or abort_all: true.", param="rid")
        model = worker_registry.find(body.model).name if body.model else None
        await model_controller.abort(None if body.abort_all else body.request_id, model, body.timeout)
        return _DONE

    @route("/load_lora_adapter", LoadAdapterRequest)
    async def load_adapter(request: Request) -> Json:
        """Load a LoRA adapter

        Loads a PEFT adapter into every worker of a model. Requests then name it in `model`. A name that is in use gets
        the new adapter. Replace `lora_path` with an adapter of your own.
        """
        new = await body_of(request, LoadAdapterRequest)
        await model_controller.load_adapter(
            worker_registry.find(new.model), new.lora_name, WeightSource(new.lora_path, new.revision), new.timeout
        )
        return _DONE

    @route("/unload_lora_adapter", UnloadAdapterRequest)
    async def unload_adapter(request: Request) -> Json:
        """Unload a LoRA adapter

        Removes an adapter from every worker. `/v1/models` lists the adapters that are loaded.
        """
        old = await body_of(request, UnloadAdapterRequest)
        if not (owners := [model for model in models(old) if old.lora_name in model.adapters()]):
            raise ApiError(404, f"No adapter is named {old.lora_name!r}; see /v1/models.", param="lora_name")
        for model in owners:
            await model_controller.unload_adapter(model, old.lora_name, old.timeout)
        return _DONE
