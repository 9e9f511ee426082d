"""How a model takes images and audio: which tokens stand for them, and what their rows need beyond an embedding."""

from collections.abc import Callable
from typing import Any, NamedTuple

from baton.protocol.jobs import Modality
from baton.protocol.workers import MediaTokens


class VideoFormat(NamedTuple):
    """How a model was trained to see a video. Its frames are encoded in groups, and each group becomes one item."""

    frames_per_item: int
    text: Callable[[int, float], str]
    """Returns an item's text from its number and its time in seconds. `{}` stands for the item itself."""
    time_step: Callable[[float], float] | None = None
    """If M-RoPE's time axis runs through the video, this turns the seconds between two items into positions."""
    low_detail_options: dict[str, Any] | None = None
    """The image processor's options for a frame at low detail."""


class MediaInputs(NamedTuple):
    tokens: dict[Modality, MediaTokens]
    vision_refusal: str | None = None
    """The reason why the model takes no images."""
    bidirectional_tokens: int = 0
    """If an image's tokens attend to each other in both directions, the most that it has, with its markers."""
    has_mrope: bool = False
    """Whether an image's tokens have positions by their row and column (M-RoPE)."""
    deepstack_layers: int = 0
    """The encoder gives each token one more embedding for each of so many first layers, to add to its output."""
    video: VideoFormat | None = None


def plain_media(name: str, config: Any) -> MediaInputs:
    """Describes a model that has no code here for images, and so can take them only as plain rows of embeddings."""
    if getattr(config, "vision_config", None) is None:
        return MediaInputs({}, "it takes only text")
    if "mrope" in repr(getattr(config.get_text_config(), "rope_parameters", None)):
        return MediaInputs({}, f"a {name} needs M-RoPE for images, which only Baton's native Qwen models have")
    if config.model_type.startswith(("gemma", "paligemma")):
        return MediaInputs({}, f"a {name} needs bidirectional attention, which only Baton's native Gemma models have")
    if (token := getattr(config, "image_token_id", None)) is None:
        return MediaInputs({}, f"a {name} names no image token")
    return MediaInputs({"image": MediaTokens(token, token)})
