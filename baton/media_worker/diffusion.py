"""Loads and runs a diffusers pipeline with its LoRA adapters, for both image and video generation."""

import inspect
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import diffusers
import torch
from PIL import Image

from baton.engine.checkpoint.files import find, read_json
from baton.media_worker.image_io import check_pixels, read_image
from baton.media_worker.settings import MediaSettings
from baton.protocol.media import DiffusionParams, InvalidTask
from baton.runtime.startup import StartupError, first_line
from baton.worker.task_runner import ReportProgress

_INDEX = "model_index.json"
_STEP_OPTIONS = ("num_inference_steps", "strength")


def fetch_pipeline(model: str, revision: str | None, trusts_code: bool) -> Path:
    """Returns a pipeline's folder, and downloads it if needed. One with its own code is refused unless trusted."""

    def check(index: dict[str, Any]) -> None:
        libraries = {entry[0] for entry in index.values() if isinstance(entry, list) and entry and entry[0]}
        others = libraries - {"diffusers", "transformers"}
        third_party = [library for library in others if not hasattr(diffusers.pipelines, library)]
        if (third_party or not isinstance(index.get("_class_name"), str)) and not trusts_code:
            raise StartupError(f"{model} brings its own code; give --trust-remote-code if you trust it")

    folder = find(model, revision, _INDEX, [_INDEX], check)
    if folder == Path(model).expanduser():
        return folder
    try:  # diffusers knows which of a repository's many files the pipeline needs.
        options = {"revision": revision, "use_safetensors": True, "trust_remote_code": trusts_code}
        return Path(diffusers.DiffusionPipeline.download(model, **options))
    except Exception as error:  # The disk, the hub and diffusers each raise their own kinds of error.
        raise StartupError(f"{model} could not be downloaded ({first_line(error)[:200]}); give a folder") from None


def parameters(pipeline: Any) -> dict[str, inspect.Parameter]:
    """Returns the parameters that a call of the pipeline accepts, by name."""
    return dict(inspect.signature(pipeline.__call__).parameters)


class DiffusionPipelineRunner:
    """Holds a loaded pipeline, turns a request's parameters into its arguments, and calls it."""

    def __init__(
        self, folder: Path, device: torch.device, dtype: torch.dtype, trusts_code: bool, settings: MediaSettings
    ) -> None:
        self.settings = settings
        self.name = str(read_json(folder / _INDEX).get("_class_name"))
        diffusers.logging.disable_progress_bar()
        # Wan's authors ask for its VAE to run in float32.
        dtypes = {"default": dtype, "vae": torch.float32 if self.name.startswith("Wan") else dtype}
        try:
            self.pipeline: Any = diffusers.DiffusionPipeline.from_pretrained(
                folder, dtype=dtypes, use_safetensors=True, trust_remote_code=trusts_code
            ).to(device)
        except Exception as error:  # diffusers raises many kinds of error.
            raise StartupError(f"cannot load {folder} ({first_line(error)[:300]}); check its files") from None
        self._adapters = {name: f"adapter{number}" for number, name in enumerate(settings.adapters)}
        for name, path in settings.adapters.items():
            self._load_adapter(path, self._adapters[name])

    def _load_adapter(self, path: str, key: str) -> None:
        try:
            self.pipeline.load_lora_weights(str(Path(path).expanduser()), adapter_name=key, use_safetensors=True)
            is_loaded = any(key in names for names in self.pipeline.get_list_adapters().values())
        except Exception as error:  # diffusers and peft raise many kinds of error.
            raise StartupError(f"cannot load the adapter {path} ({first_line(error)[:300]}); check it") from None
        if not is_loaded:
            raise StartupError(f"the adapter {path} changes nothing in this model; use one that was trained on it")

    def images(self, params: DiffusionParams, param: str) -> list[Image.Image]:
        return [read_image(data, self.settings.max_input_pixels, param) for data in params.images]

    def arguments(self, pipeline: Any, params: DiffusionParams, size: tuple[int | None, int | None]) -> dict[str, Any]:
        """Returns the pipeline's keyword arguments. Raises `InvalidTask` for a parameter that it would ignore."""
        accepted = parameters(pipeline)
        width, height = size
        if params.lora and params.lora not in self._adapters:
            known = ", ".join(self._adapters) or "there are none"
            raise InvalidTask(f"lora takes only the name of a registered adapter ({known}), never a file.", "lora")
        for name in params.options.keys() - accepted.keys():
            raise InvalidTask(f"A {self.name} takes no {name} here; leave it out.", name)
        if "strength" in accepted:
            steps, strength = (float(params.options.get(name, accepted[name].default) or 0) for name in _STEP_OPTIONS)
            if 0 < steps * strength < 1:
                raise InvalidTask(
                    f"A strength of {strength:g} leaves none of {steps:g} steps; raise either.", "strength"
                )
        if width and height:
            check_pixels(width, height, self.settings.max_output_pixels, "size")
            if width % (step := self.size_step) or height % step:
                raise InvalidTask(f"This model makes only sizes that are multiples of {step}.", "size")
        sizes = {"width": width, "height": height} if width and "width" in accepted else {}
        if width and height and "max_area" in accepted:  # Without this, the pipeline scales every size to its own.
            sizes["max_area"] = width * height
        return {"prompt": params.prompt, **sizes, **self._guidance(accepted, params), **params.options}

    def _guidance(self, accepted: dict[str, inspect.Parameter], params: DiffusionParams) -> dict[str, str]:
        """Returns a blank negative prompt if one is needed to turn on classifier-free guidance.

        A pipeline that has `true_cfg_scale` ignores it unless there is a negative prompt, and ignores a negative
        prompt unless that scale is over 1.
        """
        if "true_cfg_scale" not in accepted:
            return {}
        if float(params.options.get("true_cfg_scale", accepted["true_cfg_scale"].default) or 0) > 1:
            return {"negative_prompt": " "}
        if "negative_prompt" in params.options:
            raise InvalidTask(f"A {self.name} needs a true_cfg_scale over 1 for a negative prompt.", "negative_prompt")
        return {}

    @property
    def size_step(self) -> int:
        """Widths and heights must be multiples of this. Some pipelines would silently round any other size."""
        pipeline = self.pipeline
        if ratio := getattr(pipeline, "vae_spatial_compression_ratio", None):  # This is LTX, which has no patches.
            return int(ratio)
        scale = getattr(pipeline, "vae_scale_factor_spatial", None) or getattr(pipeline, "vae_scale_factor", 8)
        return max(8, int(scale) * (2 if hasattr(pipeline, "transformer") else 1))

    def run(
        self, pipeline: Any, params: DiffusionParams, arguments: dict[str, Any], report: ReportProgress
    ) -> Iterator[Any]:
        """Yields the results. Each has its own call of the pipeline, so none depends on how many were requested."""
        if params.lora:
            self.pipeline.enable_lora()
            self.pipeline.set_adapters([self._adapters[params.lora]], [params.lora_scale])
        elif self._adapters:
            self.pipeline.disable_lora()
        pipeline.set_progress_bar_config(disable=True)
        for number in range(params.count):

            def on_step_end(running: Any, step: int, _time: object, tensors: Any, done: int = number) -> Any:
                report((done + (step + 1) / max(step + 1, getattr(running, "num_timesteps", 50))) / params.count)
                return tensors

            report(number / params.count)
            callback = {"callback_on_step_end": on_step_end} if "callback_on_step_end" in parameters(pipeline) else {}
            try:
                generator = torch.Generator().manual_seed(params.seed + number)
                yield pipeline(**arguments, **callback, generator=generator)
            except ValueError as error:  # A pipeline raises this to refuse its arguments.
                raise InvalidTask(f"The model refused the request: {first_line(error)[:300]}") from None
