"""Video generation from a prompt, or from a prompt and an image, with a diffusers pipeline."""

from typing import Any

import numpy as np
import torch

from baton.media_worker.diffusion import DiffusionPipelineRunner, parameters
from baton.media_worker.video_io import write_video
from baton.protocol.media import GenerateVideo, InvalidTask, MediaFile, TaskInput, TaskResult, ValidateVideo
from baton.runtime.startup import StartupError
from baton.worker.task_runner import ReportProgress

_TEMPORAL_SCALES = ("vae_scale_factor_temporal", "vae_temporal_compression_ratio", "vae_temporal_scale_factor")


class VideoRunner:
    """Runs `GenerateVideo` tasks, and `ValidateVideo` tasks, which only check the arguments."""

    def __init__(self, diffusion: DiffusionPipelineRunner) -> None:
        self._diffusion = diffusion
        self._accepted = parameters(diffusion.pipeline)
        if not self._accepted.keys() >= {"prompt", "num_frames"}:
            raise StartupError(f"a {diffusion.name} makes no videos from prompts; is it for the image role?")

    def __call__(self, work: TaskInput, report: ReportProgress) -> TaskResult:
        if isinstance(work, ValidateVideo):
            self._arguments(work.video_task)
            return TaskResult()
        assert isinstance(work, GenerateVideo)
        files = []
        for result in self._diffusion.run(self._diffusion.pipeline, work.params, self._arguments(work), report):
            frames = (np.nan_to_num(result.frames[0][: work.frames]).clip(0, 1) * 255).round().astype(np.uint8)
            data = write_video(frames, work.fps, self._audio(result, work))
            files.append(MediaFile(data, frames.shape[2], frames.shape[1]))
        return TaskResult(files=files)

    def _arguments(self, video_task: GenerateVideo) -> dict[str, Any]:
        diffusion, params, pipeline = self._diffusion, video_task.params, self._diffusion.pipeline
        if video_task.frames > (limit := diffusion.settings.max_output_frames):
            raise InvalidTask(
                f"{video_task.frames} frames are over the limit of {limit}; lower seconds or fps.", "seconds"
            )
        if bool(params.images) != ("image" in self._accepted):
            advice = "takes no input_reference; leave it out" if params.images else "needs an input_reference; send one"
            raise InvalidTask(f"A {diffusion.name} {advice}.", "input_reference")
        arguments = diffusion.arguments(pipeline, params, (params.width, params.height))
        if params.images:
            arguments["image"] = diffusion.images(params, "input_reference")[0]
        arguments |= {name: video_task.fps for name in ("fps", "frame_rate") if name in self._accepted}
        # A model generates a first frame and then whole groups, so the count is rounded up. The surplus is cut off.
        group = next((getattr(pipeline, name) for name in _TEMPORAL_SCALES if hasattr(pipeline, name)), 1)
        return arguments | {"num_frames": video_task.frames + -(video_task.frames - 1) % group, "output_type": "np"}

    def _audio(self, result: Any, video_task: GenerateVideo) -> tuple[np.ndarray, int] | None:
        """Returns the generated audio, cut to the video's length, and its sample rate. Most models generate none."""
        if (audio := getattr(result, "audio", None)) is None:
            return None
        pipeline = self._diffusion.pipeline
        rate = pipeline.vocoder.config.output_sampling_rate if hasattr(pipeline, "vocoder") else result.sampling_rate
        samples = torch.atleast_2d(torch.as_tensor(audio[0]))[:2, : rate * video_task.frames // video_task.fps]
        return samples.float().cpu().numpy(), int(rate)
