"""The simulator's worker: the real scheduler and roles on a virtual clock, with function calls in place of sockets."""

from collections.abc import Callable
from functools import partial
from typing import Protocol

from msgspec import structs

from baton.benchmarks.simulation.clock import Clock
from baton.benchmarks.simulation.profile import Profile, Work
from baton.engine.core.scheduler import Chunk
from baton.engine.core.sequence import Sequence
from baton.protocol.hashing import short_hash
from baton.protocol.jobs import Sample, Token
from baton.protocol.messages import Accepted, Decode, Prefill, Ticket
from baton.protocol.workers import Load, RoleName, Totals, WorkerInfo
from baton.worker.role import MAX_REPORTED_ROOM
from baton.worker.role_switch import MakeRole
from baton.worker.step_meter import StepMeter

ANSWER_TOKEN = 0
"""Every token that a virtual worker generates has this id."""
_SAMPLE = Sample(ANSWER_TOKEN)


class Owner(Protocol):
    """The simulated request that a job belongs to. It is told what a router would be told."""

    def on_token(self, token: Token) -> None:
        """Called with each token that the job generates."""

    def on_kv_arrived(self, token: Token) -> None:
        """Called when all of the job's KV has reached its decode worker, with the job's first token."""

    def on_revoked(self) -> None:
        """Called when the job's reserved blocks have been given to an older stream."""


class VirtualWorker:
    """A simulated worker. Placement reads this object directly, so its load reports have no delay."""

    takes_jobs = True

    def __init__(
        self,
        name: str,
        profile: Profile,
        roles: dict[RoleName, MakeRole],
        role: RoleName,
        clock: Clock,
        bytes_per_second: float,
        on_room: Callable[[], None],
    ) -> None:
        """`on_room` is called when the worker has room again, after placement has seen it full."""
        self.scheduler = profile.scheduler()
        self._clock = clock
        self._role_factories = roles
        self.role = roles[role](self)
        model, fingerprint = profile.model, profile.fingerprint
        self.info = WorkerInfo(
            name, self.role.name, model, "", 0, "", fingerprint, profile.max_model_len, "simulated", kind="simulated"
        )
        self.cached: set[int] = set()
        self.offloaded: set[int] = set()
        self.totals = Totals()
        self._timing = profile.timing
        self._transfer_seconds = profile.kv_bytes_per_token / bytes_per_second
        self._on_room = on_room
        self._meter = StepMeter(self.totals)
        self._owners: dict[Sequence, Owner] = {}
        self._tokens_sent: dict[Sequence, int] = {}
        self._link_is_free_at = 0.0
        self._is_stepping = False
        self._load: Load | None = None
        self._was_full = False
        self.scheduler.kv.announce_to(self._cache_changed)
        self.scheduler.on_revoked = lambda sequence: self._owners[sequence].on_revoked()

    @property
    def load(self) -> Load:
        if self._load is None:
            scheduler = self.scheduler
            self._load = Load(
                room=min(self.role.room(), MAX_REPORTED_ROOM),
                queued_tokens=scheduler.queued_tokens,
                compute_seconds=self._meter.compute_time.seconds_per_token,
                transfer_seconds=self._transfer_seconds,
                step_cost=self._meter.step_cost,
            )
            if not self._load.room:
                self._was_full = True
        return self._load

    def report(self, backlog: int, is_flipping: bool) -> Load:
        """Returns the load that a real worker would report to the planner."""
        scheduler = self.scheduler
        return Load(
            state="ready" if self.takes_jobs else "draining",
            running=len(scheduler.running),
            waiting=len(scheduler) - len(scheduler.running),
            kv_blocks_total=scheduler.kv.pool.num_blocks,
            kv_blocks_held=scheduler.kv.pool.num_held,
            totals=structs.replace(self.totals),
            role=self.role.name,
            next_role=self._other_role if is_flipping else None,
            step_cost=self._meter.step_cost,
            most_jobs=scheduler.max_num_seqs,
            backlog=backlog,
        )

    @property
    def _other_role(self) -> RoleName:
        return "decode" if self.role.name == "prefill" else "prefill"

    def flip(self, takes_jobs: bool) -> None:
        self.role = self._role_factories[self._other_role](self)
        self.takes_jobs = takes_jobs
        self.info = structs.replace(self.info, role=self.role.name)
        self._wake()

    @property
    def free_blocks(self) -> int:
        return self.scheduler.kv.pool.num_free

    @property
    def room(self) -> int:
        return self.load.room

    @property
    def num_jobs(self) -> int:
        return len(self.scheduler)

    @property
    def queued_tokens(self) -> int:
        return self.load.queued_tokens

    def reaches(self, worker_id: str) -> bool:
        return True

    def _cache_changed(self, block_hash: bytes, is_cached: bool) -> None:
        if is_cached:
            self.cached.add(short_hash(block_hash))
        else:
            self.cached.discard(short_hash(block_hash))

    def offer(self, offer: Decode | Prefill, owner: Owner) -> tuple[Sequence, Ticket | None] | None:
        """Returns the accepted job's sequence and its ticket, if it needs one. Returns None if the worker is busy."""
        sequence = Sequence(offer.job, self.info.fingerprint)
        self._load = None
        if not isinstance(answer := self.role.admit(sequence, offer), Accepted):
            return None
        self._owners[sequence] = owner
        self.totals.jobs += 1
        self._wake()
        return sequence, answer.ticket

    def now(self) -> float:
        return self._clock.now

    def issue_ticket(self, sequence: Sequence) -> Ticket:
        return Ticket(b"", "", self.info.fingerprint, sequence.num_computed)

    def prefill_for(self, sequence: Sequence, offer: Prefill) -> Accepted:
        self.scheduler.enqueue_prompt(sequence)
        self._tokens_sent[sequence] = offer.ticket.held_tokens
        return Accepted(offer.job.id)

    def arrive(self, sequence: Sequence, token: Token) -> None:
        """Starts to decode a reserved sequence whose KV and first token have arrived."""
        token = self.scheduler.take_over(sequence, token)
        self._wake()
        self._owners[sequence].on_token(token)

    def end(self, sequence: Sequence) -> None:
        if self._owners.pop(sequence, None):
            self._tokens_sent.pop(sequence, None)
            self.scheduler.remove(sequence)
            self._wake()

    def _wake(self) -> None:
        self._load = None
        if not self._is_stepping:
            self._is_stepping = True
            self._clock.at(self._clock.now, self._step)
        if self._was_full and self.role.room():
            self._was_full = False
            self._on_room()

    def _step(self) -> None:
        chunks = self.scheduler.schedule(self.role.prefill_budget())
        self._is_stepping = bool(chunks)
        self._load = None
        if chunks:
            seconds = self._timing.seconds(Work.of(chunks))
            self._clock.at(self._clock.now + seconds, partial(self._commit, chunks, seconds))

    def _commit(self, chunks: list[Chunk], seconds: float) -> None:
        self._meter.record_step(chunks, seconds)
        tokens = self.scheduler.commit(chunks, [_SAMPLE] * len(chunks))
        for chunk in chunks:
            if chunk.sequence in self._tokens_sent:
                self._send(chunk.sequence)
        for sequence, token in tokens:
            self._owners[sequence].on_token(token)
        self.totals.tokens_generated += len(tokens)
        self.role.after_step(chunks, seconds)
        self._wake()
        self._step()

    def _send(self, sequence: Sequence) -> None:
        """Sends the KV that a step has computed at once, over a link that carries one transfer at a time."""
        new_tokens = max(0, sequence.num_computed - self._tokens_sent[sequence])
        self._tokens_sent[sequence] += new_tokens
        self._link_is_free_at = max(self._link_is_free_at, self._clock.now) + new_tokens * self._transfer_seconds
        if token := sequence.last_token:
            self.scheduler.pause(sequence)
            self._clock.at(self._link_is_free_at, partial(self._delivered, sequence, token))

    def _delivered(self, sequence: Sequence, token: Token) -> None:
        if owner := self._owners.get(sequence):
            self.end(sequence)
            owner.on_kv_arrived(token)
