"""The settings of workers that read or generate media."""

from dataclasses import dataclass
from typing import Annotated

from baton.protocol.settings import named_paths


@dataclass(frozen=True)
class MediaSettings:
    """Limits on media inputs and outputs, the embedding cache, and the adapters of diffusion models."""

    max_input_pixels: Annotated[int, "Most pixels in an image or a video's frame that is sent", 1] = 36_000_000
    max_input_seconds: Annotated[float, "Longest sound or video that is sent", 0.1] = 600.0
    max_input_frames: Annotated[int, "Most frames in a video that is sent", 1] = 18_000
    video_sample_frames: Annotated[int, "How many of a video's frames the model is shown", 1, 256] = 8
    max_output_pixels: Annotated[int, "Most pixels in an image or a frame that is made", 64] = 2048 * 2048
    max_output_frames: Annotated[int, "Most frames in a video that is made", 1] = 257
    embedding_cache_mib: Annotated[int, "Memory for the embeddings of images that were seen before", 0] = 256
    diffusion_lora_modules: Annotated[tuple[str, ...], "LoRA adapters for an image or video model, as name=path"] = ()

    @property
    def adapters(self) -> dict[str, str]:
        return named_paths("--diffusion-lora-modules", self.diffusion_lora_modules)

    def __post_init__(self) -> None:
        _ = self.adapters  # Parsing them now reports a malformed flag at start-up.
