"""The work of the media pools. A task is done whole by one worker, and is simply done again if that worker is lost."""

from typing import Literal

from msgspec import Struct, field

from baton.protocol.jobs import MultiModalItem

SAMPLE_RATE = 24000
"""Of speech, which is 16-bit mono."""
MAX_TASK_BYTES = 96 << 20
"""Of a message that carries media to a worker."""
AudioFormat = Literal["mp3", "opus", "aac", "flac", "wav", "pcm"]
ImageFormat = Literal["png", "jpeg", "webp"]


class Preprocess(Struct, frozen=True, tag=True):
    """Checks an image or a video, and says what stands for it in a prompt."""

    data: bytes
    is_video: bool
    is_low: bool
    fit: tuple[int, int] | None = None
    """The height and width to shrink it into."""
    cache_scope: str = ""
    """It joins the digest, so that tenants share no cached image."""


class EncodeItem(Struct, frozen=True, tag=True):
    """Sends a picture's embeddings to the worker that has asked for them."""

    mm_item: MultiModalItem
    secret: bytes = b""
    address: str = ""


class Transcribe(Struct, frozen=True, tag=True):
    data: bytes
    language: str | None = None
    prompt: str | None = None
    temperature: float = 0.0
    may_be_silent: bool = False
    """Whether it may have no sound track."""


class Synthesize(Struct, frozen=True, tag=True):
    text: str
    voice: str | None
    format: AudioFormat
    speed: float = 1.0


class EncodeAudio(Struct, frozen=True, tag=True):
    """Makes a file of speech."""

    pcm: bytes
    format: AudioFormat


class DiffusionParams(Struct, frozen=True, omit_defaults=True):
    """What images and videos have in common. It is stored, so add only optional fields."""

    prompt: str
    seed: int
    """Output i has this plus i."""
    count: int = 1
    width: int | None = None
    height: int | None = None
    options: dict[str, int | float | str] = {}
    """By the names that diffusers has for them."""
    images: list[bytes] = []
    lora: str | None = None
    lora_scale: float = 1.0


class GenerateImage(Struct, frozen=True, tag=True):
    params: DiffusionParams
    mask: bytes | None = None
    format: ImageFormat = "png"
    quality: int = 100


class GenerateVideo(Struct, frozen=True, tag="Film"):
    """Video jobs store this, so its tag and its fields keep the names that they are stored under."""

    params: DiffusionParams = field(name="scene")
    frames: int
    fps: int


class ValidateVideo(Struct, frozen=True, tag=True):
    """Checks all that can be checked of a video without making it."""

    video_task: GenerateVideo


TaskInput = (
    Preprocess | EncodeItem | Transcribe | Synthesize | EncodeAudio | GenerateImage | GenerateVideo | ValidateVideo
)


def is_quick(work: TaskInput) -> bool:
    """Such work has threads of its own, and waits for no model."""
    return isinstance(work, Preprocess | EncodeAudio | ValidateVideo)


class PreprocessedItem(Struct, frozen=True):
    digest: str
    tokens: list[int]
    data: bytes | None
    """The picture itself, unless it is the file that was sent."""


class TranscriptSegment(Struct, frozen=True):
    start: float
    end: float
    text: str
    tokens: list[int]


class Transcript(Struct, frozen=True):
    seconds: float
    language: str
    segments: list[TranscriptSegment]

    @property
    def text(self) -> str:
        return "".join(segment.text for segment in self.segments).strip()


class MediaFile(Struct, frozen=True):
    data: bytes
    width: int = 0
    height: int = 0


class TaskResult(Struct, frozen=True, omit_defaults=True):
    files: list[MediaFile] = []
    items: list[PreprocessedItem] = []
    transcript: Transcript | None = None
    refusal: str | None = None
    param: str | None = None


class InvalidTask(Exception):
    """The task itself is at fault. The message is for the client."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param
