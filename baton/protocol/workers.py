"""What a worker says about itself."""

from typing import Annotated, Literal, NamedTuple, get_args

from msgspec import Meta, Struct, structs

PROTOCOL_VERSION = 2
"""Processes work together only if theirs are equal. Raise it when a release changes a message, or what a seed gives."""

RoleName = Literal["prefill", "decode"]
ROLES: tuple[RoleName, ...] = ("prefill", "decode")
MediaRole = Literal["encode", "transcribe", "speak", "image", "video"]
MEDIA_ROLES: tuple[MediaRole, ...] = get_args(MediaRole)
ToolParser = Literal[
    "hermes",
    "qwen3_coder",
    "llama3_json",
    "mistral",
    "mistral_list",
    "deepseek_v3",
    "deepseek_v31",
    "kimi_k2",
    "openai",
]
ReasoningParser = Literal["deepseek_r1", "qwen3", "mistral", "openai_gptoss", "none"]
WorkerState = Literal["ready", "draining", "stalled"]
WorkerKind = Literal["model", "simulated", "media"]
"""A "model" worker runs a language model, and a "simulated" one only takes the time that such a worker would."""


class Fingerprint(Struct, frozen=True):
    """Everything that two workers must share before one may use the other's KV."""

    weights: str
    dtype: str
    tokenizer: str
    """All of `TextAssets`, so that every router treats a model's requests alike."""
    kv_dtype: str
    kv_layout: str
    block_size: int

    def differences(self, other: "Fingerprint") -> list[str]:
        theirs = structs.asdict(other)
        return [
            f"{field} ({value} against {theirs[field]})"
            for field, value in structs.asdict(self).items()
            if value != theirs[field]
        ]


class WorkerInfo(Struct, frozen=True):
    """A worker's entry in the registry. The id belongs to the process and is never used again."""

    id: str
    role: RoleName | MediaRole
    """The one that it was started with, which is its pool. Its reports say what it does now."""
    model: str
    host: str
    pid: int
    address: str
    fingerprint: Fingerprint
    max_model_len: int
    kernels: str
    protocol: int = PROTOCOL_VERSION
    kv_block_bytes: int = 0
    kind: WorkerKind = "model"
    origin: str = ""
    """The digest and revision of the weights that it was started with. Only a "model" worker has one."""
    has_experts: bool = False
    folder: str = ""
    """Where it read the weights that it was started with."""

    def pairs_with(self, other: "WorkerInfo") -> bool:
        return self.fingerprint == other.fingerprint

    def differences(self, other: "WorkerInfo") -> list[str]:
        """Why the two do not pair."""
        return self.fingerprint.differences(other.fingerprint)


class TextAssets(Struct, frozen=True, omit_defaults=True):
    """All that a router needs in order to turn text into this model's tokens and back."""

    tokenizer_json: str
    chat_template: str | None
    special_tokens: dict[str, str]
    vocab_size: int
    eos_token_ids: tuple[int, ...]
    temperature: Annotated[float, Meta(ge=0)]
    top_k: int
    top_p: Annotated[float, Meta(ge=0, le=1)]
    min_p: Annotated[float, Meta(ge=0, le=1)] = 0.0
    repetition_penalty: Annotated[float, Meta(gt=0)] = 1.0
    tool_template: str | None = None
    """Some models have a second template, for conversations with tools."""
    tool_call_parser: ToolParser | None = None
    reasoning_parser: ReasoningParser | None = None
    """With None, the router works these two out from the template."""
    logits_processors: tuple[str, ...] = ()
    image_token: int | None = None
    """The one that the template writes for an image, if the model takes any."""
    vision_refusal: str | None = None
    """Why Baton cannot give images to a model that would take them."""


class Totals(Struct, omit_defaults=True):
    """Counts since the worker started."""

    jobs: int = 0
    steps: int = 0
    busy_seconds: float = 0.0
    prompt_seconds: float = 0.0
    prompt_tokens_computed: int = 0
    prompt_tokens_cached: int = 0
    tokens_generated: int = 0
    draft_tokens: int = 0
    draft_tokens_accepted: int = 0
    preemptions: int = 0
    kv_bytes_sent: int = 0
    kv_bytes_received: int = 0
    kv_send_seconds: float = 0.0
    nccl_bytes_sent: int = 0
    nccl_fallbacks: int = 0
    flips: int = 0
    disconnects: int = 0
    frames_rejected: dict[str, int] = {}
    images_encoded: int = 0


class StepCost(NamedTuple):
    """The seconds that a step of decoding takes."""

    fixed: float
    per_stream: float


class Load(Struct, frozen=True, omit_defaults=True):
    """A worker's state at one moment."""

    state: WorkerState = "ready"
    room: int = 0
    """How many more jobs are worth offering. A hint: only the worker's answer admits a job."""
    running: int = 0
    waiting: int = 0
    queued_tokens: int = 0
    """Prompt tokens that it has accepted and still has to compute."""
    kv_blocks_total: int = 0
    kv_blocks_held: int = 0
    compute_seconds: float | None = None
    """Measured time to compute one prompt token."""
    transfer_seconds: float | None = None
    """Measured time to send one token's KV."""
    totals: Totals | None = None
    role: RoleName | None = None
    next_role: RoleName | None = None
    """If so, it is "draining" only in order to flip."""
    step_cost: StepCost | None = None
    most_jobs: int = 0
    backlog: int = 0
    """The jobs for its model that wait at all routers."""
    is_paused: bool = False
    """For new weights, or with its memory released."""
    warnings: tuple[str, ...] = ()
    """Why its kernels or its transfers are slower than they could be, each with the cure."""
