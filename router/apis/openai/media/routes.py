"""The routes under /v1/audio, /v1/images and /v1/videos."""

from typing import Annotated, Literal

from fastapi import APIRouter, Query, Request
from fastapi.responses import Response

from baton.router.apis import replies
from baton.router.apis.openai.media import audio, images, videos
from baton.router.apis.openapi import OpenApiDocs
from baton.router.errors import ApiError
from baton.router.http.state import AppState
from baton.router.jobs.video import VideoJobs
from baton.router.tenancy import Caller
from baton.router.validation import Json


def add_media_routes(routes: APIRouter, app_state: AppState, jobs: VideoJobs, docs: OpenApiDocs) -> None:
    def caller_of(request: Request) -> Caller:
        return app_state.access.caller(request.headers)

    @routes.post("/audio/transcriptions", **docs.of(replies.Transcription, audio.TranscriptionRequest))
    async def transcribe() -> Response:
        """Transcribe audio

        Turns speech into text or subtitles, on a `transcribe` worker. `file` is an upload in a form, or a data URL in
        JSON.
        """
        return audio.TranscriptionHandler(app_state)

    @routes.post("/audio/speech", **docs.of("audio/*", audio.SpeechRequest))
    async def speak() -> Response:
        """Generate speech

        Reads a text aloud on a `speak` worker, and gives the audio file.
        """
        return audio.SpeechHandler(app_state)

    @routes.post("/images/generations", **docs.of(replies.Images, images.ImageRequest))
    async def generate_images() -> Response:
        """Generate images

        Draws images from a prompt on an `image` worker, and gives them as base64 or as URLs.
        """
        return images.ImageHandler(app_state, edits=False)

    @routes.post("/images/edits", **docs.of(replies.Images, images.ImageRequest))
    async def edit_images() -> Response:
        """Edit images

        Redraws an image by a prompt, on an `image` worker. `image` and `mask` are uploads in a form, or data URLs in
        JSON.
        """
        return images.ImageHandler(app_state, edits=True)

    @routes.get("/images/files/{name}", **docs.of("image/*"))
    async def image_file(name: str) -> Response:
        """Get a generated image

        Gives an image that was asked for with `response_format: "url"`. It needs no key, so that a browser can show it.
        Only whoever asked for the image knows its name.
        """
        if name.endswith(".mp4"):
            raise ApiError(404, "There is no such image.", code="file_not_found")
        return Response(await app_state.files.get(name), media_type=f"image/{name.rpartition('.')[2]}")

    @routes.post("/videos/generations", **docs.of("video/mp4", videos.VideoRequest))
    async def make_video() -> Response:
        """Generate a video and wait for it

        Gives the MP4 itself, from a `video` worker. For a long video, make a job with `POST /v1/videos`.
        """
        return videos.VideoHandler(app_state, None)

    @routes.post("/videos", status_code=202, **docs.of(replies.Video, videos.VideoRequest, status=202))
    async def create_video() -> Response:
        """Create a video job

        Answers 202 once a `video` worker has checked the request. The job goes on without its client, and outlives its
        router.
        """
        return videos.VideoHandler(app_state, jobs)

    @routes.get("/videos", **docs.of(replies.Items))
    async def list_videos(
        request: Request,
        after: Annotated[str | None, Query(pattern=r"^video_[0-9a-f]{40}$")] = None,
        limit: Annotated[int, Query(ge=1, le=100)] = 20,
        order: Literal["asc", "desc"] = "desc",
    ) -> Json:
        """List video jobs

        Gives a page of the caller's own video jobs.
        """
        found = await jobs.page(caller_of(request), after, limit + 1, order == "desc")
        return replies.page_of(found[:limit], has_more=len(found) > limit)

    @routes.get("/videos/{video_id}", **docs.of(replies.Video))
    async def get_video(request: Request, video_id: str) -> Json:
        """Get a video job

        Gives a video job with its `status` and `progress`.
        """
        return (await jobs.find(caller_of(request), video_id)).video

    @routes.get("/videos/{video_id}/content", **docs.of("video/mp4"))
    async def video_content(
        request: Request, video_id: str, variant: Literal["video"] = "video", index: Annotated[int, Query(ge=0)] = 0
    ) -> Response:
        """Download a video

        Gives the MP4 of a completed job, and 409 until then. `index` chooses among the job's `n` videos.
        """
        stored = await jobs.find(caller_of(request), video_id)
        if (status := stored.video["status"]) != "completed":
            raise ApiError(409, f"The video is {status}, so it has no content.", code="video_not_ready")
        if index >= len(stored.files):
            raise ApiError(400, f"The job has {len(stored.files)} videos, from index 0.", param="index")
        return Response(await app_state.files.get(stored.files[index]), media_type="video/mp4")

    @routes.delete("/videos/{video_id}", **docs.of(replies.Deleted))
    async def delete_video(request: Request, video_id: str) -> Json:
        """Delete a video job

        Deletes the job and its files, and stops it if it has not ended.
        """
        await jobs.delete(caller_of(request), video_id)
        return {"id": video_id, "object": "video.deleted", "deleted": True}
