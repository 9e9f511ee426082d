"""Makes and edits images."""

from contextlib import suppress
from typing import Any

import diffusers
from PIL import Image

from baton.media_worker.diffusion import DiffusionPipelineRunner, parameters
from baton.media_worker.image_io import read_mask, write_image
from baton.protocol.media import GenerateImage, InvalidTask, MediaFile, TaskInput, TaskResult
from baton.runtime.startup import StartupError
from baton.worker.task_runner import ReportProgress


class ImageRunner:
    def __init__(self, diffusion: DiffusionPipelineRunner) -> None:
        taken = parameters(diffusion.pipeline)
        if "num_frames" in taken or "prompt" not in taken:
            raise StartupError(f"a {diffusion.name} makes no images from prompts; is it for the video role?")
        self._diffusion = diffusion
        self._plain = self._sibling(diffusers.AutoPipelineForText2Image, "prompt")
        self._editing = self._sibling(diffusers.AutoPipelineForImage2Image, "image")
        self._masking = self._sibling(diffusers.AutoPipelineForInpainting, "mask_image")

    def _sibling(self, family: Any, needed: str) -> Any:
        """A pipeline on the same weights that takes that argument, if there is one."""
        own = self._diffusion.pipeline
        if (taken := parameters(own)).keys() & {"image", "mask_image"} == {needed} - {"prompt"}:
            return own
        with suppress(ValueError):
            return family.from_pipe(own)
        return own if needed in taken else None

    def __call__(self, work: TaskInput, report: ReportProgress) -> TaskResult:
        assert isinstance(work, GenerateImage)
        diffusion, params = self._diffusion, work.params
        pipeline = self._masking if work.mask else self._editing if params.images else self._plain
        if pipeline is None:
            param = "mask" if work.mask else "image"
            raise InvalidTask(f"A {diffusion.name} takes no {param}; leave it out.", param)
        images, size = diffusion.images(params, "image"), (params.width, params.height)
        if images and not params.width:
            size = self._size_like(images[0])
        arguments = diffusion.arguments(pipeline, params, size)
        if work.mask:
            if (mask := read_mask(work.mask, diffusion.settings.max_input_pixels)).size != images[0].size:
                raise InvalidTask("The mask must have the size of the image.", "mask")
            arguments["mask_image"] = mask
        taken = parameters(pipeline)
        if images and ("strength" in taken or "width" not in taken):  # it starts from one image, at that one's size
            if len(images) > 1:
                raise InvalidTask(f"A {diffusion.name} edits one image at a time.", "image")
            assert size[0] and size[1]
            images = [images[0].resize((size[0], size[1]), Image.Resampling.LANCZOS)]
        if images:
            arguments["image"] = images if len(images) > 1 else images[0]
        made = (result.images[0] for result in diffusion.run(pipeline, params, arguments, report))
        try:
            return TaskResult(
                files=[MediaFile(write_image(image, work.format, work.quality), *image.size) for image in made]
            )
        except (AttributeError, TypeError):  # a signature does not say whether the pipeline can do without these
            for name, param in (("image", "image"), ("mask_image", "mask")):
                if name in taken and name not in arguments:
                    raise InvalidTask(f"A {diffusion.name} only edits, and needs the {param}.", param) from None
            raise

    def _size_like(self, image: Image.Image) -> tuple[int, int]:
        step, most = self._diffusion.size_step, self._diffusion.settings.max_output_pixels
        shrink = min(1.0, (most / (image.width * image.height)) ** 0.5)
        width, height = (max(step, int(side * shrink) // step * step) for side in image.size)
        return width, height
