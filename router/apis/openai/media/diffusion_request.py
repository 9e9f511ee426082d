"""The fields that requests for images and for videos share."""

import re
import secrets
from typing import Annotated, Any

from pydantic import AliasChoices, BeforeValidator, Field, PlainValidator

from baton.protocol.media import DiffusionParams
from baton.router.apis.openai.media.handler import MediaRequest
from baton.router.errors import ApiError
from baton.router.http.dialects import Refusal
from baton.router.serving.attachments import Attachment, as_upload
from baton.router.validation import Body, MinusOneIsRandom, from_json_text

Upload = Annotated[Attachment, PlainValidator(as_upload, json_schema_input_type=str)]
COUNT = AliasChoices("n", "num_outputs_per_prompt")
_Side = Annotated[int, Field(ge=8, le=16384)]
_Scale = Annotated[float, Field(ge=0, le=100)]
_PASSED_ON = {"negative_prompt", "num_inference_steps", "guidance_scale", "guidance_scale_2", "true_cfg_scale"}
_PASSED_ON |= {"guidance_rescale", "strength"}


def _named(value: Any) -> Any:
    return {"name": value} if isinstance(value, str) and not value.startswith("{") else from_json_text(value)


class Lora(Body, extra="forbid"):
    name: str = Field(max_length=256)
    """A name from --diffusion-lora-modules, and never a file."""
    scale: float = Field(1, ge=-10, le=10)


class DiffusionRequest(MediaRequest):
    refused = {
        **dict.fromkeys(["output_path", "output_dir"], Refusal("a request cannot name a path")),
        **dict.fromkeys(["auto_json_caption", "prompt_expansion_model"], Refusal("write the whole prompt yourself")),
    }
    prompt: str = Field(min_length=1, max_length=32_000)
    n: int = Field(1, ge=1, le=10, validation_alias=COUNT)
    size: str | None = Field(None, pattern=r"^(auto|[1-9]\d{0,4}[x*][1-9]\d{0,4})$")
    """Width by height, such as 512x768. By default the model's own, or that of the image that is edited."""
    width: _Side | None = None
    height: _Side | None = None
    seed: Annotated[int | None, Field(ge=-1, lt=2**63), MinusOneIsRandom] = None
    negative_prompt: str | None = Field(None, max_length=32_000)
    num_inference_steps: int | None = Field(
        None, ge=1, le=200, validation_alias=AliasChoices("num_inference_steps", "steps")
    )
    guidance_scale: _Scale | None = Field(None, validation_alias=AliasChoices("guidance_scale", "guidance"))
    guidance_scale_2: _Scale | None = None
    true_cfg_scale: _Scale | None = None
    guidance_rescale: float | None = Field(None, ge=0, le=1)
    strength: float | None = Field(None, gt=0, le=1)
    """How far an edit may stray from its image."""
    lora: Annotated[Lora | None, BeforeValidator(_named)] = None

    def params(self, images: list[bytes]) -> DiffusionParams:
        sides = (self.width, self.height)
        if self.size not in (None, "auto"):
            width, height = map(int, re.split(r"[x*]", self.size or ""))
            if self.width not in (None, width) or self.height not in (None, height):
                raise ApiError(400, "size disagrees with width and height; send only one.", param="size")
            sides = width, height
        if sides.count(None) == 1:
            raise ApiError(400, "width and height go together; give both.", param="width")
        seed = secrets.randbits(31) if self.seed is None else self.seed
        options = {name: value for name in _PASSED_ON if (value := getattr(self, name)) not in (None, "")}
        lora = (self.lora.name, self.lora.scale) if self.lora else (None, 1.0)
        return DiffusionParams(self.prompt, seed, self.n, *sides, options, images, *lora)
