"""POST /v1/videos and /v1/videos/generations"""

from pydantic import Field

from baton.protocol.media import GenerateVideo, ValidateVideo
from baton.router.apis.openai.media.diffusion_request import COUNT, DiffusionRequest, Upload
from baton.router.apis.openai.media.handler import MediaHandler, pool_for, run_task, send_file, send_json
from baton.router.errors import ApiError
from baton.router.http.dialects import Refusal
from baton.router.http.state import AppState
from baton.router.jobs.video import VideoJobs
from baton.router.serving.attachments import read_all

DEFAULT_SECONDS = 4


class VideoRequest(DiffusionRequest):
    refused = {
        **DiffusionRequest.refused,
        **dict.fromkeys(["image", "images", "mask"], Refusal("to start from an image, use input_reference")),
    }
    n: int = Field(1, ge=1, le=4, validation_alias=COUNT)
    seconds: float | None = Field(None, gt=0, le=3600)
    fps: int = Field(16, ge=1, le=120)
    num_frames: int | None = Field(None, ge=1, le=100_000)
    """It may be given in place of `seconds`."""
    input_reference: Upload | None = None
    """An image to start from, for a model that takes one."""

    @property
    def frames(self) -> int:
        frames = max(1, round((self.seconds or DEFAULT_SECONDS) * self.fps))
        if self.seconds and self.num_frames not in (None, frames):
            raise ApiError(400, "num_frames disagrees with seconds and fps; send only one.", param="num_frames")
        return self.num_frames or frames


class VideoHandler(MediaHandler):
    """Without `jobs`, the reply is the video itself."""

    def __init__(self, app_state: AppState, jobs: VideoJobs | None) -> None:
        super().__init__(app_state)
        self._jobs = jobs

    async def serve(self) -> None:
        request, app_state = await self.read(VideoRequest), self.app_state
        pool, reference = pool_for(self, "video", request.model), request.input_reference
        images = await read_all([(reference, "input_reference")] if reference else [], app_state.media)
        video_task = GenerateVideo(params := request.params(images), request.frames, request.fps)
        if self._jobs is None:
            if request.n > 1:
                raise ApiError(400, "This route gives one file; for more, make a job with POST /v1/videos.", param="n")
            await send_file(self, (await run_task(self, pool, video_task)).files[0].data, "video/mp4")
            return
        app_state.dispatcher.check_room(pool.queue, pool.members)
        await self._jobs.store.check(self.caller.tenant)
        await app_state.files.check()
        await run_task(self, pool, ValidateVideo(video_task))
        duration = video_task.frames / video_task.fps
        size = f"{params.width}x{params.height}" if params.width else "auto"
        fields = {"model": pool.name, "prompt": params.prompt, "size": size, "seconds": f"{duration:g}"}
        extensions = {"duration": duration, "fps": video_task.fps, "n": params.count, "seed": params.seed}
        video = await self._jobs.create(self.caller.tenant, fields | extensions, video_task, self.held)
        await send_json(self, video, status=202)
