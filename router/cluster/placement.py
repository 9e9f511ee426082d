"""Chooses the workers for a job, by what each choice would cost in time.

Everything that it looks at comes from the workers or from the request, so all routers agree.
"""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from hashlib import blake2b
from statistics import fmean
from typing import Generic, NamedTuple, Protocol, TypeVar

from baton.protocol.hashing import BlockHashes, root_hash
from baton.protocol.jobs import Job
from baton.protocol.workers import Fingerprint, Load, WorkerInfo

UNMEASURED_SECONDS = 1e-3
UNMEASURED_TRANSFER = 0.05
"""Of the time to compute the same tokens."""
TOKENS_PER_NEIGHBOUR = 32
"""Each job that shares a decode worker costs about as much time as computing this many more tokens."""
LOYALTY_TOKENS = 8 * TOKENS_PER_NEIGHBOUR
"""What it is worth to stay with a conversation's worker: that one may have eight more jobs than another."""


class Candidate(Protocol):
    info: WorkerInfo
    cached: set[int]

    @property
    def load(self) -> Load: ...

    @property
    def takes_jobs(self) -> bool: ...

    @property
    def free_blocks(self) -> int: ...

    @property
    def room(self) -> int: ...

    @property
    def num_jobs(self) -> int: ...

    @property
    def queued_tokens(self) -> int: ...

    def reaches(self, worker_id: str) -> bool: ...


W = TypeVar("W", bound=Candidate)


@dataclass
class PlacementRequest:
    """A job, and what else decides where it goes."""

    job: Job
    local_tokens: int | None
    """A decode worker may read at most this many uncached tokens itself; None for any number."""
    affinity: str | None = None
    hashes: dict[tuple[Fingerprint, str], BlockHashes] = field(default_factory=dict)
    """The choices of one prompt share these."""

    def uncached(self, worker: Candidate) -> int:
        job, fingerprint = self.job, worker.info.fingerprint
        if (hashes := self.hashes.get(key := (fingerprint, job.adapter))) is None:
            root = root_hash(fingerprint, job.cache_salt, job.adapter)
            hashes = self.hashes[key] = BlockHashes(
                root, job.prompt + job.generated, fingerprint.block_size, job.mm_items
            )

        def missing(block: int) -> bool:
            return hashes.short(block) not in worker.cached

        # Caches drop their tails first, so the first missing block can be found by halving.
        blocks = 0 if job.sampling.scores_prompt else (job.num_tokens - 1) // fingerprint.block_size
        held = 0 if not blocks or missing(0) else bisect_left(range(blocks), True, key=missing)
        return job.num_tokens - held * fingerprint.block_size

    def fits(self, worker: Candidate) -> bool:
        length = self.job.max_length if worker.info.role == "decode" else self.job.num_tokens
        return length <= worker.info.max_model_len

    def favourite(self, workers: Sequence[W]) -> W | None:
        return rendezvous(self.affinity, workers) if self.affinity is not None and workers else None


def rendezvous(key: str, workers: Sequence[W]) -> W:
    """A worker's coming or going moves only the keys that are its own."""
    return max(workers, key=lambda w: blake2b(f"{w.info.id} {key}".encode(), digest_size=8).digest())


class Route(NamedTuple, Generic[W]):
    decode: W
    prefill: W | None


def place(demand: PlacementRequest, workers: Sequence[W], waited: float = 0.0) -> Route[W] | None:
    """None if the job has to wait."""
    able = [worker for worker in workers if worker.takes_jobs and demand.fits(worker)]
    if not any(worker.info.role == "decode" and _has_room(demand, worker) for worker in able):
        return None
    if demand.job.recovered:  # a full worker would take it, but only to let it wait
        full = {w for w in able if w.info.role == "decode" and not _could_start(demand.job.num_tokens, w)}
        if any(worker.info.role == "decode" and worker not in full for worker in able):
            able = [worker for worker in able if worker not in full]
    _, route = min(_Costs(demand, able, waited).routes(), key=lambda priced: priced[0])
    return route if route.prefill is None or _has_room(demand, route.prefill) else None


def migration_target(demand: PlacementRequest, length: int, workers: Sequence[W], old: W) -> W | None:
    """A decode worker that could take a running job of `length` tokens and its KV right now, if there is one."""
    homes = [
        worker
        for worker in workers
        if worker.info.role == "decode" and worker.takes_jobs and _could_start(length, worker) and demand.fits(worker)
        if worker.info.pairs_with(old.info) and old.reaches(worker.info.id)
    ]
    return demand.favourite(homes) or min(homes, key=lambda worker: worker.num_jobs, default=None)


def blocks_wanted(length: int, worker: Candidate) -> int:
    return length // worker.info.fingerprint.block_size + 3  # with room to grow


def _could_start(length: int, worker: Candidate) -> bool:
    return worker.room > 0 and worker.free_blocks >= blocks_wanted(length, worker)


def _has_room(demand: PlacementRequest, worker: Candidate) -> bool:
    return worker.room > 0 or demand.job.recovered


class _Costs(Generic[W]):
    """Seconds, for one job."""

    def __init__(self, demand: PlacementRequest, workers: list[W], waited: float) -> None:
        self._demand = demand
        self._waited = waited
        measured = [worker.load.compute_seconds for worker in workers if worker.load.compute_seconds]
        self._typical = fmean(measured) if measured else UNMEASURED_SECONDS
        self._decoders = [worker for worker in workers if worker.info.role == "decode"]
        self._missing = {worker: demand.uncached(worker) for worker in self._decoders if _has_room(demand, worker)}
        self._prefillers = [worker for worker in workers if worker.info.role == "prefill"]
        measured = [worker.load.transfer_seconds for worker in self._prefillers if worker.load.transfer_seconds]
        self._typical_transfer = fmean(measured) if measured else UNMEASURED_TRANSFER * self._typical

    def routes(self) -> Iterator[tuple[float, Route[W]]]:
        """The best route through each decode worker that has room."""
        demand, loyalty = self._demand, LOYALTY_TOKENS * self._typical
        favourite, senders = demand.favourite(self._decoders), self._senders()
        for decode, missing in self._missing.items():
            cost = TOKENS_PER_NEIGHBOUR * decode.num_jobs * self._typical - loyalty * (decode is favourite)
            short = demand.local_tokens is not None and missing <= demand.local_tokens
            partners = (s for s in senders if s[1].info.pairs_with(decode.info) and s[1].reaches(decode.info.id))
            if short or (partner := next(partners, None)) is None:
                next_turn = short and missing < demand.job.num_tokens
                yield cost + self._reading(decode, missing) - loyalty * next_turn, Route(decode, None)
            else:
                reading, prefill = partner
                yield cost + reading + self._transfer(prefill, missing), Route(decode, prefill)

    def _senders(self) -> list[tuple[float, W]]:
        """The prefill workers, cheapest first.

        One with no room is worth waiting for if it holds a long prefix. Other jobs may be waiting
        for it too, which nobody reports, so the time already waited counts against it.
        """
        demand, priced = self._demand, []
        favourite = demand.favourite(self._prefillers)
        for worker in self._prefillers if demand.local_tokens is not None else ():
            cost = self._reading(worker, demand.uncached(worker))
            cost += 0 if _has_room(demand, worker) else self._waited
            priced.append((cost - LOYALTY_TOKENS * self._typical * (worker is favourite), worker))
        least_missing = min(self._missing.values())
        return sorted(priced, key=lambda pair: pair[0] + self._transfer(pair[1], least_missing))

    def _transfer(self, sender: W, tokens: int) -> float:
        return tokens * (sender.load.transfer_seconds or self._typical_transfer)

    def _reading(self, worker: W, tokens: int) -> float:
        return (worker.queued_tokens + tokens) * (worker.load.compute_seconds or self._typical)
