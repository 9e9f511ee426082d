"""The routes under /v1/files and /v1/batches."""

from typing import Annotated, Any, Literal

import fastapi
from fastapi import APIRouter, Request
from fastapi.responses import Response, StreamingResponse
from pydantic import Field

from baton.router.apis import replies
from baton.router.apis.openai.batches.upload import ExpiresAfter, UploadHandler, UploadRequest
from baton.router.apis.openapi import OpenApiDocs
from baton.router.errors import ApiError
from baton.router.http.handler import QueryHandler, RequestHandler
from baton.router.http.state import AppState
from baton.router.jobs.batches import Batches, BatchOrder
from baton.router.jobs.stored_format import encode
from baton.router.tenancy import Caller
from baton.router.validation import Json, Metadata, RequestBody

_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_MAX_WINDOW_DAYS = 30


class BatchRequest(RequestBody):
    input_file_id: str
    endpoint: Literal["/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/embeddings"]
    completion_window: str = Field("24h", pattern=r"^[1-9][0-9]{0,6}[smhd]$")
    """The time after which the batch expires, such as `90m`, `24h` or `7d`."""
    metadata: Metadata | None = None
    output_expires_after: ExpiresAfter | None = None

    def as_order(self) -> BatchOrder:
        window = int(self.completion_window[:-1]) * _UNIT_SECONDS[self.completion_window[-1]]
        if window > _MAX_WINDOW_DAYS * _UNIT_SECONDS["d"]:
            raise ApiError(400, f"completion_window may be at most {_MAX_WINDOW_DAYS}d.", param="completion_window")
        fields = self.model_dump(include={"input_file_id", "endpoint", "completion_window", "metadata"})
        return BatchOrder(fields, window, self.output_expires_after.seconds if self.output_expires_after else None)


class File(replies.Reply):
    id: str
    object: Literal["file"]
    filename: str
    purpose: Literal["batch", "batch_output"]
    bytes: int
    created_at: int
    expires_at: int
    status: Literal["processed"]


class Batch(replies.Reply, extra="allow"):
    """OpenAI's batch object. It also has the time at which it reached each status."""

    id: str
    object: Literal["batch"]
    status: Literal["in_progress", "cancelling", "finalizing", "completed", "failed", "expired", "cancelled"]
    endpoint: str
    input_file_id: str
    output_file_id: str | None
    error_file_id: str | None
    request_counts: dict[Literal["total", "completed", "failed"], int]
    errors: dict[str, Any] | None
    """Once it has ended, the first hundred lines that failed, with their numbers."""


def add_batch_routes(routes: APIRouter, app_state: AppState, optional: Batches | None, docs: OpenApiDocs) -> None:
    def batches() -> Batches:
        if optional is None:
            raise ApiError(400, "Files and batches need a store, and this router has --store none.")
        return optional

    def caller_of(request: Request) -> Caller:
        return app_state.access.caller(request.headers)

    @routes.post("/files", **docs.of(File, UploadRequest))
    async def upload_file() -> Response:
        """Upload a file

        Takes a multipart form with the input of a batch: up to 50,000 requests in JSON Lines, and 200 MiB.
        """
        return UploadHandler(app_state, batches().files)

    @routes.get("/files", **docs.of(replies.Items))
    async def list_files(
        request: Request,
        after: str | None = None,
        limit: Annotated[int, fastapi.Query(ge=1, le=10_000)] = 10_000,
        order: Literal["asc", "desc"] = "desc",
        purpose: str | None = None,
    ) -> Response:
        """List the files

        Gives a page of the tenant's files, by default the newest first.
        """
        caller, found = caller_of(request), list[Json]()
        while len(found) <= limit and (page := await batches().files.page(caller, after, 100, order == "desc")):
            found += [file for file in page if purpose in (None, file["purpose"])]
            after = page[-1]["id"]
        return replies.as_json(replies.page_of(found[:limit], has_more=len(found) > limit))

    @routes.get("/files/{file_id}", **docs.of(File))
    async def get_file(request: Request, file_id: str) -> Json:
        """Get a file

        Gives its name, size and expiry.
        """
        return (await batches().files.find(caller_of(request), file_id)).file

    @routes.get("/files/{file_id}/content", **docs.of("application/jsonl"))
    async def get_file_content(request: Request, file_id: str) -> Response:
        """Download a file

        Gives the bytes of an input, output or error file.
        """
        stored = await batches().files.find(caller_of(request), file_id)
        headers = {"content-length": str(stored.file["bytes"]), "x-content-type-options": "nosniff"}
        return StreamingResponse(batches().files.content(stored), headers=headers, media_type="application/jsonl")

    @routes.delete("/files/{file_id}", **docs.of(replies.Deleted))
    async def delete_file(request: Request, file_id: str) -> Json:
        """Delete a file

        A batch that finds its input gone fails, and keeps its results so far.
        """
        await batches().files.delete(caller_of(request), file_id)
        return {"id": file_id, "object": "file", "deleted": True}

    async def create(handler: RequestHandler) -> bytes:
        return encode(await batches().create(handler.caller, (await handler.parse(BatchRequest)).as_order()))

    @routes.post("/batches", **docs.of(Batch, BatchRequest))
    async def create_batch() -> Response:
        """Create a batch

        Runs each line of an uploaded file, on the capacity that other requests leave. It outlives any restart.
        """
        return QueryHandler(app_state, create)

    @routes.get("/batches", **docs.of(replies.Items))
    async def list_batches(
        request: Request, after: str | None = None, limit: Annotated[int, fastapi.Query(ge=1, le=100)] = 20
    ) -> Response:
        """List the batches

        Gives a page of the tenant's batches, the newest first.
        """
        found = await batches().page(caller_of(request), after, limit + 1)
        return replies.as_json(replies.page_of(found[:limit], has_more=len(found) > limit))

    @routes.get("/batches/{batch_id}", **docs.of(Batch))
    async def get_batch(request: Request, batch_id: str) -> Json:
        """Get a batch

        Gives its status and counts, and once it has ended, the ids of its output and error files.
        """
        return await batches().find(caller_of(request), batch_id)

    @routes.post("/batches/{batch_id}/cancel", **docs.of(Batch))
    async def cancel_batch(request: Request, batch_id: str) -> Json:
        """Cancel a batch

        Keeps the results so far, and puts the other lines into the error file. One that has ended stays as it is.
        """
        return await batches().cancel(caller_of(request), batch_id)
