"""Image generation, editing and inpainting with a diffusers pipeline."""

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
    """Runs each `GenerateImage` task on the variant of the pipeline that takes its inputs."""

    def __init__(self, diffusion: DiffusionPipelineRunner) -> None:
        accepted = parameters(diffusion.pipeline)
        if "num_frames" in accepted or "prompt" not in accepted:
            raise StartupError(f"a {diffusion.name} makes no images from prompts; is it for the video role?")
        self._diffusion = diffusion
        self._text_to_image = self._pipeline_for(diffusers.AutoPipelineForText2Image, "prompt")
        self._image_to_image = self._pipeline_for(diffusers.AutoPipelineForImage2Image, "image")
        self._inpainting = self._pipeline_for(diffusers.AutoPipelineForInpainting, "mask_image")

    def _pipeline_for(self, auto_class: Any, needed: str) -> Any:
        """Returns a pipeline that shares the loaded weights and takes the argument `needed`, or None if none does."""
        loaded = self._diffusion.pipeline
        if (accepted := parameters(loaded)).keys() & {"image", "mask_image"} == {needed} - {"prompt"}:
            return loaded
        with suppress(ValueError):
            return auto_class.from_pipe(loaded)
        return loaded if needed in accepted else None

    def __call__(self, work: TaskInput, report: ReportProgress) -> TaskResult:
        assert isinstance(work, GenerateImage)
        diffusion, params = self._diffusion, work.params
        if work.mask:
            pipeline = self._inpainting
        elif params.images:
            pipeline = self._image_to_image
        else:
            pipeline = self._text_to_image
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
        accepted = parameters(pipeline)
        if images and ("strength" in accepted or "width" not in accepted):
            # Such a pipeline starts from one image, and its output has that image's size.
            if len(images) > 1:
                raise InvalidTask(f"A {diffusion.name} edits one image at a time.", "image")
            assert size[0] and size[1]
            images = [images[0].resize((size[0], size[1]), Image.Resampling.LANCZOS)]
        if images:
            arguments["image"] = images if len(images) > 1 else images[0]
        outputs = (result.images[0] for result in diffusion.run(pipeline, params, arguments, report))
        try:
            return TaskResult(
                files=[MediaFile(write_image(image, work.format, work.quality), *image.size) for image in outputs]
            )
        except (AttributeError, TypeError):  # A signature does not say whether the image or the mask is required.
            for name, param in (("image", "image"), ("mask_image", "mask")):
                if name in accepted and name not in arguments:
                    raise InvalidTask(f"A {diffusion.name} only edits, and needs the {param}.", param) from None
            raise

    def _size_like(self, image: Image.Image) -> tuple[int, int]:
        """Returns an image's size, reduced to one that the model can generate within the limit on pixels."""
        step, max_pixels = self._diffusion.size_step, self._diffusion.settings.max_output_pixels
        shrink = min(1.0, (max_pixels / (image.width * image.height)) ** 0.5)
        width, height = (max(step, int(side * shrink) // step * step) for side in image.size)
        return width, height
