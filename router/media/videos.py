"""POST /v1/videos and /v1/videos/generations"""

from pydantic import Field

from protocol.media import Film, Rehearse
from router.api.dialects import Refusal
from router.errors import ApiError
from router.media.attachments import read_all
from router.media.exchange import MediaExchange, perform, pool_for, send_file, send_json
from router.media.scenes import COUNT, SceneRequest, Upload
from router.media.video_jobs import VideoJobs
from router.state import Router

USUAL_SECONDS = 4


class VideoRequest(SceneRequest):
    refused = {
        **SceneRequest.refused,
        **dict.fromkeys(["image", "images", "mask"], Refusal("to start from an image, use input_reference")),
    }
    n: int = Field(1, ge=1, le=4, validation_alias=COUNT)
    seconds: float | None = Field(None, gt=0, le=3600)
    fps: int = Field(16, ge=1, le=120)
    num_frames: int | None = Field(None, ge=1, le=100_000)
    """In place of `seconds`."""
    input_reference: Upload | None = None
    """An image to start from, for a model that takes one."""

    @property
    def frames(self) -> int:
        frames = max(1, round((self.seconds or USUAL_SECONDS) * self.fps))
        if self.seconds and self.num_frames not in (None, frames):
            raise ApiError(400, "num_frames disagrees with seconds and fps; send only one.", param="num_frames")
        return self.num_frames or frames


class Filming(MediaExchange):
    """Without `jobs`, the reply is the video itself."""

    def __init__(self, router: Router, jobs: VideoJobs | None) -> None:
        super().__init__(router)
        self._jobs = jobs

    async def serve(self) -> None:
        request, router = await self.read(VideoRequest), self.router
        pool, reference = pool_for(self, "video", request.model), request.input_reference
        images = await read_all([(reference, "input_reference")] if reference else [], router.media)
        film = Film(scene := request.scene(images), request.frames, request.fps)
        if self._jobs is None:
            if request.n > 1:
                raise ApiError(400, "This route gives one file; for more, make a job with POST /v1/videos.", param="n")
            await send_file(self, (await perform(self, pool, film)).files[0].data, "video/mp4")
            return
        router.errands.check_room(pool.queue, pool.workers)
        await self._jobs.store.check(self.caller.tenant)
        await router.files.check()
        await perform(self, pool, Rehearse(film))
        duration, size = film.frames / film.fps, f"{scene.width}x{scene.height}" if scene.width else "auto"
        facts = {"model": pool.name, "prompt": scene.prompt, "size": size, "seconds": f"{duration:g}"}
        more = {"duration": duration, "fps": film.fps, "n": scene.count, "seed": scene.seed}
        await send_json(self, await self._jobs.create(self.caller.tenant, facts | more, film, self.held), status=202)
