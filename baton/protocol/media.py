"""The tasks of the media workers, and their results.

One worker does a whole task. If that worker is lost, the router sends the task to another.
"""

from typing import Literal

from msgspec import Struct, field

from baton.protocol.jobs import MultiModalItem

SAMPLE_RATE = 24000
"""The sample rate of synthesized speech, which is 16-bit mono."""
MAX_TASK_BYTES = 96 << 20
"""The largest message that may carry media to a worker."""
AudioFormat = Literal["mp3", "opus", "aac", "flac", "wav", "pcm"]
ImageFormat = Literal["png", "jpeg", "webp"]


class Preprocess(Struct, frozen=True, tag=True):
    """Validates a file, and gives the digest and placeholder tokens of each image, frame or piece of audio in it."""

    data: bytes
    kind: Literal["image", "video", "frames", "audio", "soundtrack"]
    """With "frames", a video is shown as images. A soundtrack is the audio of a video, which may have none."""
    is_low: bool
    """Whether to encode the image at low detail, without tiling."""
    fit: tuple[int, int] | None = None
    """The height and width that the image is shrunk to fit into."""
    cache_scope: str = ""
    """A salt for the image's digest, so that tenants share no cached image."""


class EncodeItem(Struct, frozen=True, tag=True):
    """Runs the model's encoder on an item, and sends its embeddings to the worker that has asked for them."""

    mm_item: MultiModalItem
    secret: bytes = b""
    address: str = ""


class Transcribe(Struct, frozen=True, tag=True):
    """Turns speech into text (ASR)."""

    data: bytes
    language: str | None = None
    prompt: str | None = None
    temperature: float = 0.0
    may_be_silent: bool = False
    """Whether a file without an audio track is accepted."""


class Synthesize(Struct, frozen=True, tag=True):
    """Turns text into speech (TTS)."""

    text: str
    voice: str | None
    format: AudioFormat
    speed: float = 1.0


class EncodeAudio(Struct, frozen=True, tag=True):
    """Encodes raw speech samples as an audio file."""

    pcm: bytes
    format: AudioFormat


class DiffusionParams(Struct, frozen=True, omit_defaults=True):
    """The parameters that image and video generation share. They are stored, so add only optional fields."""

    prompt: str
    seed: int
    """The seed of the first output. Output i uses `seed + i`."""
    count: int = 1
    width: int | None = None
    height: int | None = None
    options: dict[str, int | float | str] = {}
    """Further arguments of the pipeline, under the names that diffusers has for them."""
    images: list[bytes] = []
    lora: str | None = None
    lora_scale: float = 1.0


class GenerateImage(Struct, frozen=True, tag=True):
    """Generates or edits images with a diffusion pipeline."""

    params: DiffusionParams
    mask: bytes | None = None
    format: ImageFormat = "png"
    quality: int = 100


class GenerateVideo(Struct, frozen=True, tag="Film"):
    """Generates a video. Video jobs store this, so its tag and fields keep the names that they are stored under."""

    params: DiffusionParams = field(name="scene")
    frames: int
    fps: int


class ValidateVideo(Struct, frozen=True, tag=True):
    """Validates a video task as far as possible without generating the video."""

    video_task: GenerateVideo


TaskInput = (
    Preprocess | EncodeItem | Transcribe | Synthesize | EncodeAudio | GenerateImage | GenerateVideo | ValidateVideo
)


def is_quick(work: TaskInput) -> bool:
    """Whether a task is cheap. Cheap tasks run on threads of their own, and never wait for a model."""
    return isinstance(work, Preprocess | EncodeAudio | ValidateVideo)


class PreprocessedItem(Struct, frozen=True):
    """An image, a video frame or a piece of audio, with the tokens that stand for it in a prompt."""

    mm_item: MultiModalItem
    """Its positions are as at the start of a prompt. It has no data if the file that was sent can be used."""
    tokens: list[int]
    text: str = ""
    """In a model's own video format, the item's share of the video's text: its marker, and perhaps a timestamp."""


class TranscriptSegment(Struct, frozen=True):
    """A part of a transcript, with its start and end in seconds."""

    start: float
    end: float
    text: str
    tokens: list[int]


class Transcript(Struct, frozen=True):
    """The result of a `Transcribe` task. `seconds` is the length of the audio."""

    seconds: float
    language: str
    segments: list[TranscriptSegment]

    @property
    def text(self) -> str:
        return "".join(segment.text for segment in self.segments).strip()


class MediaFile(Struct, frozen=True):
    """A generated image, video or audio file."""

    data: bytes
    width: int = 0
    height: int = 0


class TaskResult(Struct, frozen=True, omit_defaults=True):
    """The result of any task. Each kind of task fills in only its own field."""

    files: list[MediaFile] = []
    items: list[PreprocessedItem] = []
    transcript: Transcript | None = None
    refusal: str | None = None
    """Why the task is invalid, as a message for the client. `param` names the request field that is at fault."""
    param: str | None = None


class InvalidTask(Exception):
    """A task cannot be done because of its input. The message is for the client."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param
