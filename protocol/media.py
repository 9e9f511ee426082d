"""The work of the media pools. A task is done whole by one worker, and is simply done again if that worker is lost."""

from typing import Literal

from msgspec import Struct

from protocol.jobs import Picture

SAMPLE_RATE = 24000
"""Of speech, which is 16-bit mono."""
MAX_TASK_BYTES = 96 << 20
"""Of a message that carries media to a worker."""
SoundFormat = Literal["mp3", "opus", "aac", "flac", "wav", "pcm"]
ImageFormat = Literal["png", "jpeg", "webp"]


class Describe(Struct, frozen=True, tag=True):
    """Checks an image or a video, and says what stands for it in a prompt."""

    data: bytes
    is_video: bool
    is_low: bool
    fit: tuple[int, int] | None = None
    """The height and width to shrink it into."""
    cache_scope: str = ""
    """It joins the digest, so that tenants share no cached image."""


class Encode(Struct, frozen=True, tag=True):
    """Sends a picture's embeddings to the worker that has asked for them."""

    picture: Picture
    secret: bytes = b""
    address: str = ""


class Transcribe(Struct, frozen=True, tag=True):
    data: bytes
    language: str | None = None
    prompt: str | None = None
    temperature: float = 0.0
    may_be_silent: bool = False
    """Whether it may have no sound track."""


class Speak(Struct, frozen=True, tag=True):
    text: str
    voice: str | None
    format: SoundFormat
    speed: float = 1.0


class Pack(Struct, frozen=True, tag=True):
    """Makes a file of speech."""

    pcm: bytes
    format: SoundFormat


class Scene(Struct, frozen=True, omit_defaults=True):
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


class Draw(Struct, frozen=True, tag=True):
    scene: Scene
    mask: bytes | None = None
    format: ImageFormat = "png"
    quality: int = 100


class Film(Struct, frozen=True, tag=True):
    scene: Scene
    frames: int
    fps: int


class Rehearse(Struct, frozen=True, tag=True):
    """Checks all that can be checked of a video without making it."""

    film: Film


Work = Describe | Encode | Transcribe | Speak | Pack | Draw | Film | Rehearse


def is_quick(work: Work) -> bool:
    """Such work has threads of its own, and waits for no model."""
    return isinstance(work, Describe | Pack | Rehearse)


class Seen(Struct, frozen=True):
    digest: str
    tokens: list[int]
    data: bytes | None
    """The picture itself, unless it is the file that was sent."""


class Segment(Struct, frozen=True):
    start: float
    end: float
    text: str
    tokens: list[int]


class Transcript(Struct, frozen=True):
    seconds: float
    language: str
    segments: list[Segment]

    @property
    def text(self) -> str:
        return "".join(segment.text for segment in self.segments).strip()


class File(Struct, frozen=True):
    data: bytes
    width: int = 0
    height: int = 0


class Outcome(Struct, frozen=True, omit_defaults=True):
    files: list[File] = []
    seen: list[Seen] = []
    transcript: Transcript | None = None
    refusal: str | None = None
    param: str | None = None


class Refused(Exception):
    """The task itself is at fault. The message is for the client."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param
