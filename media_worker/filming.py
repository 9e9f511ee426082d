"""Makes videos."""

from typing import Any

import numpy as np
import torch

from media_worker.clips import write_clip
from media_worker.diffusion import Diffusion, parameters
from protocol.media import File, Film, Outcome, Refused, Rehearse, Work
from protocol.startup import StartupError
from worker.tasks import Report

_TEMPORAL_SCALES = ("vae_scale_factor_temporal", "vae_temporal_compression_ratio", "vae_temporal_scale_factor")


class Filming:
    def __init__(self, diffusion: Diffusion) -> None:
        self._diffusion = diffusion
        self._taken = parameters(diffusion.pipeline)
        if not self._taken.keys() >= {"prompt", "num_frames"}:
            raise StartupError(f"a {diffusion.name} makes no videos from prompts; is it for the image role?")

    def __call__(self, work: Work, report: Report) -> Outcome:
        if isinstance(work, Rehearse):
            self._arguments(work.film)
            return Outcome()
        assert isinstance(work, Film)
        files = []
        for result in self._diffusion.run(self._diffusion.pipeline, work.scene, self._arguments(work), report):
            frames = (np.nan_to_num(result.frames[0][: work.frames]).clip(0, 1) * 255).round().astype(np.uint8)
            files.append(
                File(write_clip(frames, work.fps, self._sound(result, work)), frames.shape[2], frames.shape[1])
            )
        return Outcome(files=files)

    def _arguments(self, film: Film) -> dict[str, Any]:
        diffusion, scene, pipeline = self._diffusion, film.scene, self._diffusion.pipeline
        if film.frames > (most := diffusion.settings.max_output_frames):
            raise Refused(f"{film.frames} frames are over the limit of {most}; lower seconds or fps.", "seconds")
        if bool(scene.images) != ("image" in self._taken):
            advice = "takes no input_reference; leave it out" if scene.images else "needs an input_reference; send one"
            raise Refused(f"A {diffusion.name} {advice}.", "input_reference")
        arguments = diffusion.arguments(pipeline, scene, (scene.width, scene.height))
        if scene.images:
            arguments["image"] = diffusion.images(scene, "input_reference")[0]
        arguments |= {name: film.fps for name in ("fps", "frame_rate") if name in self._taken}
        # A model makes a first frame and then whole groups. It is asked for enough, and the rest is cut off.
        group = next((getattr(pipeline, name) for name in _TEMPORAL_SCALES if hasattr(pipeline, name)), 1)
        return arguments | {"num_frames": film.frames + -(film.frames - 1) % group, "output_type": "np"}

    def _sound(self, result: Any, film: Film) -> tuple[np.ndarray, int] | None:
        if (audio := getattr(result, "audio", None)) is None:
            return None
        pipeline = self._diffusion.pipeline
        rate = pipeline.vocoder.config.output_sampling_rate if hasattr(pipeline, "vocoder") else result.sampling_rate
        samples = torch.atleast_2d(torch.as_tensor(audio[0]))[:2, : rate * film.frames // film.fps]
        return samples.float().cpu().numpy(), int(rate)
