"""The messages between a router and a worker. A split request goes:

1. router -> decode worker    `Decode`
2. decode worker -> router    `Accepted` with a `Ticket` (or `Busy`)
3. router -> prefill worker   `Prefill` with that ticket, answered by `Accepted` (or `Busy`)
4. prefill -> decode worker   the KV, through kv_transfer
5. prefill worker -> router   `Token` 0
6. decode worker -> router    `Token` 0 again, then the rest

A connection is a session: when it ends, the worker drops the jobs that came over it.
"""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from baton.protocol.jobs import Job, Sample, Token
from baton.protocol.media import TaskInput, TaskResult
from baton.protocol.model_spec import ModelSpec, ModelStatus, WeightSource
from baton.protocol.stats import CacheEvent, RequestStats, StepRecord, Timeline, TimelineQuery
from baton.protocol.workers import PROTOCOL_VERSION, Fingerprint, Load, RoleName, TextAssets

TICKET_GONE = "the ticket is no longer live"
SANDBOX_FAILED = "its grammar's sandbox failed"
PeerKind = Literal["router", "planner"]


class Ticket(Struct, frozen=True):
    """The right to fill the blocks that a decode worker has reserved for one job."""

    secret: bytes
    address: str
    fingerprint: Fingerprint
    held_tokens: int
    """The decode worker already has the KV of this many tokens, and keeps it while the ticket lives."""


class Hello(Struct, frozen=True, tag=True):
    """Opens a session. Any other worker that now has this address stays silent."""

    worker_id: str
    router: str = ""
    """Its host and process id, for the log."""
    protocol: int = PROTOCOL_VERSION
    kind: PeerKind = "router"
    """A planner only watches. It sends no jobs, so no pause waits for it, and it is not told of aborts."""


class FetchTextAssets(Struct, frozen=True, tag=True):
    pass


class Decode(Struct, frozen=True, tag=True):
    job: Job
    local_tokens: int | None = None
    """Prefill here if at most this many tokens are uncached; otherwise give a ticket. None: always here."""
    moving: bool = False
    """The job can stay where it is, so it may be refused although it is `recovered`."""


class Prefill(Struct, frozen=True, tag=True):
    job: Job
    ticket: Ticket


class Task(Struct, frozen=True, tag=True):
    """It is answered and cancelled as a job is."""

    id: str
    work: TaskInput


class EncodeLocally(Struct, frozen=True, tag=True):
    """No encode worker will meet that `EmbeddingsNeeded`."""

    secret: bytes


class Cancel(Struct, frozen=True, tag=True):
    job_id: str


class Backlog(Struct, frozen=True, tag=True):
    """How many jobs for the worker's model wait at this router. Workers add these up for the planner."""

    jobs: int


class StoreTimeline(Struct, frozen=True, tag=True):
    timeline: Timeline


class RecentSteps(Struct, frozen=True, tag=True):
    limit: Annotated[int, Meta(ge=1)]


class RecentCacheEvents(Struct, frozen=True, tag=True):
    limit: Annotated[int, Meta(ge=1)]


class Flip(Struct, frozen=True, tag=True):
    role: RoleName
    seconds: float
    """After which it gives up, and stays as it was."""


class CheckWeights(Struct, frozen=True, tag=True):
    source: WeightSource
    is_adapter: bool


class FlushCache(Struct, frozen=True, tag=True):
    pass


class Abort(Struct, frozen=True, tag=True):
    """A worker passes it on to all its routers, so each gets it several times."""

    id: str
    request_id: str | None
    """None for every request."""
    model: str | None = None


class PauseAck(Struct, frozen=True, tag=True):
    """The router needs nothing more of a worker that is in the pause of this number."""

    number: int


RpcCall = TimelineQuery | RecentSteps | RecentCacheEvents | Flip | CheckWeights | FlushCache | Abort


class RpcRequest(Struct, frozen=True, tag=True):
    number: int
    question: RpcCall


class RpcReply(Struct, frozen=True, tag=True, omit_defaults=True):
    """To the `RpcRequest` of that number."""

    number: int
    timelines: list[Timeline] = []
    steps: list[StepRecord] = []
    cache_events: list[CacheEvent] = []
    refusal: str | None = None
    checked: WeightSource | None = None


class Accepted(Struct, frozen=True, array_like=True, tag=True):
    job_id: str
    ticket: Ticket | None = None


class Busy(Struct, frozen=True, array_like=True, tag=True):
    """The worker has no room for the job, or has had to take back its ticket."""

    job_id: str
    is_late: bool = False
    """A step could not wait for its grammar, so its next attempt must not go before other jobs."""


class Failed(Struct, frozen=True, array_like=True, tag=True):
    """The worker has dropped the job."""

    job_id: str
    reason: str
    own_fault: bool = False
    """The request itself is the cause, so another attempt would fail as well."""


class PromptLogprobs(Struct, frozen=True, array_like=True, tag=True):
    """The logprobs or experts of some prompt tokens, from the worker that reads them. Number 0 is its second token."""

    job_id: str
    start: int
    samples: list[Sample]


class BeamResults(Struct, frozen=True, array_like=True, tag=True):
    """The end of a beam search, with the best answer first."""

    job_id: str
    answers: list[list[Sample]]


class EmbeddingsNeeded(Struct, frozen=True, array_like=True, tag=True):
    """The embeddings of one of the job's pictures, sent to this address under this secret."""

    job_id: str
    index: int
    secret: bytes
    address: str


class TaskProgress(Struct, frozen=True, array_like=True, tag=True):
    job_id: str
    fraction: float


class TaskDone(Struct, frozen=True, array_like=True, tag=True):
    job_id: str
    outcome: TaskResult


Event = Accepted | Busy | Failed | PromptLogprobs | Token | BeamResults | EmbeddingsNeeded | TaskProgress | TaskDone


class Report(Struct, frozen=True, tag=True, omit_defaults=True):
    """Everything that has happened to one router's jobs since the last report. Also the heartbeat."""

    load: Load
    events: list[Event] = []
    cached: list[int] = []
    """Short hashes of the blocks that have joined the prefix cache; in a session's first report, of all."""
    evicted: list[int] = []
    request_stats: list[RequestStats] = []
    """Of the jobs that have ended, for whatever reason."""
    clock: float | None = None
    """The worker's steady clock, in a heartbeat."""
    status: ModelStatus | None = None
    """In a session's first report, and when it has changed."""


class TextAssetsReply(Struct, frozen=True, tag=True):
    assets: TextAssets


ToWorker = (
    Hello
    | FetchTextAssets
    | Decode
    | Prefill
    | Cancel
    | Backlog
    | StoreTimeline
    | RpcRequest
    | ModelSpec
    | PauseAck
    | Task
    | EncodeLocally
)
ToRouter = Report | TextAssetsReply | RpcReply | Abort
