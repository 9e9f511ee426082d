"""Chooses the workers for a job."""

from collections.abc import Sequence
from typing import Generic, NamedTuple, Protocol, TypeVar

from protocol.jobs import Job
from protocol.workers import Load, WorkerInfo


class Candidate(Protocol):
    info: WorkerInfo
    load: Load

    @property
    def room(self) -> int: ...

    @property
    def num_jobs(self) -> int: ...


W = TypeVar("W", bound=Candidate)


class Route(NamedTuple, Generic[W]):
    decode: W
    prefill: W | None


def place(job: Job, workers: Sequence[W], local_tokens: int | None) -> Route[W] | None:
    """None if the job has to wait. A job of at most `local_tokens` tokens is not split; with None, no job is."""
    length = len(job.prompt) + job.sampling.max_tokens
    fitting = [worker for worker in workers if length <= worker.info.max_model_len]

    def has_room(worker: W) -> bool:
        return worker.room > 0 or job.recovered

    decoders = sorted((w for w in fitting if w.info.role == "decode" and has_room(w)), key=lambda w: w.num_jobs)
    for decode in decoders:
        partners = [w for w in fitting if w.info.role == "prefill" and w.info.fingerprint == decode.info.fingerprint]
        if not partners or local_tokens is None or job.num_tokens <= local_tokens:
            return Route(decode, None)
        if free := [worker for worker in partners if has_room(worker)]:
            return Route(decode, min(free, key=lambda w: (w.load.queued_tokens, w.num_jobs)))
    return None
