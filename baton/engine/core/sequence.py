"""The state of a job inside an engine: its tokens, its KV blocks and its progress."""

from array import array
from itertools import count
from typing import TYPE_CHECKING

from baton.engine.core.beam_search import BeamSearch
from baton.engine.spec_decode.ngram_proposer import NgramProposer
from baton.protocol.hashing import BlockHashes, root_hash
from baton.protocol.jobs import Job, Sample, Token
from baton.protocol.workers import Fingerprint

if TYPE_CHECKING:  # The scheduler only carries this object for the sampler, and must not load torch.
    from baton.engine.sample.logits_processors import LogitsProcessors

_arrivals = count()


class Sequence:
    """A job's known tokens, and how many of them have KV. Each step computes some of those that have none."""

    def __init__(self, job: Job, fingerprint: Fingerprint) -> None:
        self.job = job
        self.arrival = next(_arrivals)
        self.tokens = job.prompt + job.generated
        root = root_hash(fingerprint, job.cache_salt, job.adapter)
        self.hashes = BlockHashes(root, self.tokens, fingerprint.block_size, job.mm_items)
        self.search = BeamSearch(job, fingerprint.block_size) if job.sampling.beams else None
        self.proposer = None if job.processors_need_output or self.search else NgramProposer(self.tokens)
        self.blocks: list[int] = []
        self._table, self._table_source = array("i"), self.blocks
        self.num_computed = 0
        self.num_launched = 0
        """The number of tokens that are computed or are in a step in flight."""
        self.max_computed = len(self.tokens) if self.search else job.max_length - 1
        """The most tokens that get KV here. The last token that is sampled is never fed back, so it needs none."""
        self.cached_tokens = self.draft_tokens = self.draft_tokens_accepted = 0
        self.last_token: Token | None = None
        self.scores_prompt = job.sampling.scores_prompt
        self.wants_aux_outputs = job.sampling.wants_aux_outputs
        self.logits_processors: LogitsProcessors | None = None
        """A job that needs logits processors is not scheduled until the worker has set this."""
        self.fault: tuple[int, str] | None = None
        """The length at which its logits processors failed or its logits were not finite, and the reason."""
        self._needs_logits_processors = job.has_logits_processors
        self.embeddings: dict[int, bytes] = {}
        """The embeddings of its images, by their index in the job. They are kept until the prefill ends."""

    def block_table(self, count: int) -> "array[int]":
        """Returns the first `count` block ids as int32.

        The array is cached, because converting the list for each step would be a tenth of the host's work.
        """
        if self._table_source is not self.blocks:  # A list of blocks only grows, until it is replaced.
            self._table, self._table_source = array("i"), self.blocks
        if len(self._table) < count:
            self._table.extend(self.blocks[len(self._table) :])
        return self._table[:count]

    def missing_mm_items(self) -> list[int]:
        """Lists the images whose embeddings are still needed. The sequence is not scheduled until they arrive."""
        mm_items = enumerate(self.job.mm_items)
        return [index for index, each in mm_items if each.end > self.num_launched and index not in self.embeddings]

    @property
    def num_uncomputed(self) -> int:
        return len(self.tokens) - self.num_computed

    @property
    def next_position(self) -> int:
        return len(self.tokens) - len(self.job.prompt)

    @property
    def num_due(self) -> int:
        """How many tokens the next step could compute, including one that a step in flight is still sampling."""
        if (self._needs_logits_processors and self.logits_processors is None) or (
            self.job.mm_items and self.missing_mm_items()
        ):
            return 0
        launched, known = self.num_launched, len(self.tokens)
        end = known if known > launched else launched + 1
        return (end if end < self.max_computed else self.max_computed) - launched

    def append(self, sample: Sample) -> Token:
        """Appends an output token, whether this engine sampled it or another worker handed it over."""
        position, self.scores_prompt = len(self.tokens) - len(self.job.prompt), False
        if self.embeddings:
            self.embeddings.clear()
        if self.search:  # Only the sample's top logprobs matter, because the beams start from them.
            self.search.begin(self.blocks, sample)
        else:
            self.tokens.append(sample.token_id)
        finish = None if self.search else self.job.sampling.finish(position, sample)
        self.last_token = Token(self.job.id, position, sample, finish, self.cached_tokens)
        return self.last_token
