"""A worker on virtual time: the real scheduler and the real role, with calls in place of sockets."""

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
from baton.worker.role import MOST_OFFERS
from baton.worker.role_switch import MakeRole
from baton.worker.step_meter import StepMeter

ANSWER_TOKEN = 0
_SAMPLE = Sample(ANSWER_TOKEN)


class Owner(Protocol):
    def took(self, token: Token) -> None: ...

    def handed_over(self, token: Token) -> None:
        """All the KV has arrived."""

    def revoked(self) -> None: ...


class VirtualWorker:
    """It is also what placement sees of it, so reports take no time."""

    takes_jobs = True

    def __init__(
        self,
        name: str,
        profile: Profile,
        roles: dict[RoleName, MakeRole],
        role: RoleName,
        clock: Clock,
        bytes_per_second: float,
        has_room: Callable[[], None],
    ) -> None:
        self.scheduler = profile.scheduler()
        self._clock = clock
        self._roles = roles
        self.role = roles[role](self)
        model, fingerprint = profile.model, profile.fingerprint
        self.info = WorkerInfo(
            name, self.role.name, model, "", 0, "", fingerprint, profile.max_model_len, "simulated", kind="simulated"
        )
        self.cached: set[int] = set()
        self.totals = Totals()
        self._timing = profile.timing
        self._transfer_seconds = profile.kv_bytes_per_token / bytes_per_second
        self._has_room = has_room
        self._meter = StepMeter(self.totals)
        self._owners: dict[Sequence, Owner] = {}
        self._sent: dict[Sequence, int] = {}
        self._link_is_free_at = 0.0
        self._stepping = False
        self._load: Load | None = None
        self._was_full = False
        self.scheduler.pool.on_cache_change = self._cache_changed
        self.scheduler.on_revoked = lambda sequence: self._owners[sequence].revoked()

    @property
    def load(self) -> Load:
        if self._load is None:
            scheduler = self.scheduler
            self._load = Load(
                room=min(self.role.room(), MOST_OFFERS),
                queued_tokens=scheduler.queued_tokens,
                compute_seconds=self._meter.pace.seconds_per_token,
                transfer_seconds=self._transfer_seconds,
            )
            self._was_full |= not self._load.room
        return self._load

    def report(self, backlog: int, is_flipping: bool) -> Load:
        """What the planner would hear."""
        scheduler = self.scheduler
        return Load(
            state="ready" if self.takes_jobs else "draining",
            running=len(scheduler.running),
            waiting=len(scheduler) - len(scheduler.running),
            kv_blocks_total=scheduler.pool.num_blocks,
            kv_blocks_held=scheduler.pool.num_held,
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
        self.role, self.takes_jobs = self._roles[self._other_role](self), takes_jobs
        self.info = structs.replace(self.info, role=self.role.name)
        self._changed()

    @property
    def free_blocks(self) -> int:
        return self.scheduler.pool.num_free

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
        (self.cached.add if is_cached else self.cached.discard)(short_hash(block_hash))

    def offer(self, offer: Decode | Prefill, owner: Owner) -> tuple[Sequence, Ticket | None] | None:
        """None if it is busy."""
        sequence, self._load = Sequence(offer.job, self.info.fingerprint), None
        if not isinstance(answer := self.role.admit(sequence, offer), Accepted):
            return None
        self._owners[sequence] = owner
        self.totals.jobs += 1
        self._changed()
        return sequence, answer.ticket

    def now(self) -> float:
        return self._clock.now

    def issue_ticket(self, sequence: Sequence) -> Ticket:
        return Ticket(b"", "", self.info.fingerprint, sequence.num_computed)

    def prefill_for(self, sequence: Sequence, offer: Prefill) -> Accepted:
        self.scheduler.enqueue_prompt(sequence)
        self._sent[sequence] = offer.ticket.held_tokens
        return Accepted(offer.job.id)

    def arrive(self, sequence: Sequence, token: Token) -> None:
        token = self.scheduler.take_over(sequence, token)
        self._changed()
        self._owners[sequence].took(token)

    def end(self, sequence: Sequence) -> None:
        if self._owners.pop(sequence, None):
            self._sent.pop(sequence, None)
            self.scheduler.remove(sequence)
            self._changed()

    def _changed(self) -> None:
        self._load = None
        if not self._stepping:
            self._stepping = True
            self._clock.at(self._clock.now, self._step)
        if self._was_full and self.role.room():
            self._was_full = False
            self._has_room()

    def _step(self) -> None:
        chunks = self.scheduler.schedule(self.role.prefill_tokens())
        self._stepping, self._load = bool(chunks), None
        if chunks:
            seconds = self._timing.seconds(Work.of(chunks))
            self._clock.at(self._clock.now + seconds, partial(self._commit, chunks, seconds))

    def _commit(self, chunks: list[Chunk], seconds: float) -> None:
        self._meter.stepped(chunks, seconds)
        tokens = self.scheduler.commit(chunks, [_SAMPLE] * len(chunks))
        for chunk in chunks:
            if chunk.sequence in self._sent:
                self._send(chunk.sequence)
        for sequence, token in tokens:
            self._owners[sequence].took(token)
        self.totals.tokens_generated += len(tokens)
        self.role.stepped(chunks, seconds)
        self._changed()
        self._step()

    def _send(self, sequence: Sequence) -> None:
        """What a step has computed goes at once, over a link that carries one thing at a time."""
        fresh = max(0, sequence.num_computed - self._sent[sequence])
        self._sent[sequence] += fresh
        self._link_is_free_at = max(self._link_is_free_at, self._clock.now) + fresh * self._transfer_seconds
        if token := sequence.last_token:
            self.scheduler.pause(sequence)
            self._clock.at(self._link_is_free_at, partial(self._delivered, sequence, token))

    def _delivered(self, sequence: Sequence, token: Token) -> None:
        if owner := self._owners.get(sequence):
            self.end(sequence)
            owner.handed_over(token)
