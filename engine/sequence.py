"""A job inside an engine."""

from array import array
from itertools import count
from typing import TYPE_CHECKING

from engine.beams import BeamSearch
from engine.lookup import Lookup
from protocol.hashing import BlockHashes, root_hash
from protocol.jobs import Job, Sample, Token
from protocol.workers import Fingerprint

if TYPE_CHECKING:
    from engine.steering import Steering

_arrivals = count()


class Sequence:
    """Known tokens, and how many of them have KV. A step lets the second catch up with the first."""

    def __init__(self, job: Job, fingerprint: Fingerprint) -> None:
        self.job = job
        self.arrival = next(_arrivals)
        self.tokens = job.prompt + job.generated
        root = root_hash(fingerprint, job.cache_salt, job.adapter)
        self.hashes = BlockHashes(root, self.tokens, fingerprint.block_size, job.pictures)
        self.search = BeamSearch(job, fingerprint.block_size) if job.sampling.beams else None
        self.lookup = None if job.steers_by_answer or self.search else Lookup(self.tokens)
        self.blocks: list[int] = []
        self._table, self._tabled = array("i"), self.blocks
        self.num_computed = 0
        self.num_launched = 0
        """Those that are computed, and those in steps that are still running."""
        self.max_computed = len(self.tokens) if self.search else job.max_length - 1
        """The last token that is sampled here is never fed back, so it needs no KV."""
        self.cached_tokens = self.draft_tokens = self.draft_tokens_accepted = 0
        self.last_token: Token | None = None
        self.scores_prompt = job.sampling.scores_prompt
        self.wants_insights = job.sampling.wants_insights
        self.steering: Steering | None = None
        """A job that is steered is not stepped until this has been prepared."""
        self.fault: tuple[int, str] | None = None
        """At what length its steering failed or its logits were not finite, and why."""
        self._needs_steering = job.is_steered
        self.embeddings: dict[int, bytes] = {}
        """Of its pictures, by their index, until the prompt has been read."""

    def block_table(self, count: int) -> "array[int]":
        """Its first blocks as 32-bit integers. Converting them for each step would be a tenth of the host's work."""
        if self._tabled is not self.blocks:  # a list of blocks only grows, until it is replaced
            self._table, self._tabled = array("i"), self.blocks
        if len(self._table) < count:
            self._table.extend(self.blocks[len(self._table) :])
        return self._table[:count]

    def missing_pictures(self) -> list[int]:
        """It is not stepped until it has these."""
        pictures = enumerate(self.job.pictures)
        return [index for index, each in pictures if each.end > self.num_launched and index not in self.embeddings]

    @property
    def num_uncomputed(self) -> int:
        return len(self.tokens) - self.num_computed

    @property
    def next_position(self) -> int:
        return len(self.tokens) - len(self.job.prompt)

    @property
    def num_due(self) -> int:
        """How many tokens the next step could compute. One that a running step is still sampling counts."""
        if (self._needs_steering and self.steering is None) or (self.job.pictures and self.missing_pictures()):
            return 0
        launched, known = self.num_launched, len(self.tokens)
        end = known if known > launched else launched + 1
        return (end if end < self.max_computed else self.max_computed) - launched

    def append(self, sample: Sample) -> Token:
        """Every token comes through here, whether it was sampled in this engine or handed over."""
        position, self.scores_prompt = len(self.tokens) - len(self.job.prompt), False
        if self.embeddings:
            self.embeddings.clear()
        if self.search:  # it stands only for its alternatives, from which the beams start
            self.search.begin(self.blocks, sample)
        else:
            self.tokens.append(sample.token_id)
        finish = None if self.search else self.job.sampling.finish(position, sample)
        self.last_token = Token(self.job.id, position, sample, finish, self.cached_tokens)
        return self.last_token
