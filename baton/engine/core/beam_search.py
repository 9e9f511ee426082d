"""Beam search, as `transformers` does it with `early_stopping=False`.

The beams belong to one sequence, and live in its blocks. They share every block that they have in common; only a last
block that is partly full is copied when a beam forks.
"""

from heapq import nlargest
from operator import itemgetter
from typing import NamedTuple

from baton.protocol.jobs import Job, Sample


class Beam(NamedTuple):
    """Its last sample is still to be computed."""

    samples: tuple[Sample, ...]
    score: float
    blocks: list[int]
    copied: int | None = None
    """The block whose contents its last one must first be given."""


class BeamSearch:
    def __init__(self, job: Job, block_size: int) -> None:
        self.width = job.sampling.beams
        self.best: list[list[Sample]] | None = None
        """Once the search is over."""
        self.due: list[Beam] = []
        """Those that no step has taken yet."""
        self._job = job
        self._block_size = block_size
        self._live: list[Beam] = []
        self._scored: list[tuple[Beam, Sample]] = []
        self._finished: list[tuple[float, tuple[Sample, ...]]] = []
        self._is_housed = True

    @property
    def most_blocks(self) -> int:
        shared, rest = divmod(len(self._job.prompt), self._block_size)
        return shared + self.width * -(-(rest + self._job.sampling.max_tokens) // self._block_size)

    def begin(self, blocks: list[int], first: Sample) -> None:
        self._live = [Beam((), 0.0, blocks[: -(-len(self._job.prompt) // self._block_size)])]
        self.record(self._live[0], first)

    def record(self, beam: Beam, sample: Sample) -> None:
        """The sample's alternatives are the ways in which the beam could go on."""
        self._scored.append((beam, sample))
        if len(self._scored) == len(self._live):
            self._advance()

    def _advance(self) -> None:
        sampling, length = self._job.sampling, len(self._live[0].samples) + 1
        stops, weight = sampling.stop_token_ids, length**-sampling.length_penalty
        candidates = [
            (beam.score + logprob, beam, (token_id, logprob, sample.alternatives, rank))
            for beam, sample in self._scored
            for rank, (token_id, logprob) in enumerate(sample.alternatives, 1)
            if length > sampling.min_tokens or token_id not in stops
        ]
        self._live, self._scored, self._is_housed = [], [], False
        for place, (score, parent, fields) in enumerate(sorted(candidates, key=itemgetter(0), reverse=True)):
            ends = fields[0] in stops or length == sampling.max_tokens
            if ends and place < self.width:
                self._finished.append((score * weight, (*parent.samples, Sample(*fields))))
            elif not ends and len(self._live) < self.width:
                self._live.append(Beam((*parent.samples, Sample(*fields)), score, parent.blocks))
        self._finished = nlargest(self.width, self._finished, key=itemgetter(0))
        is_full = len(self._finished) == self.width
        if not self._live or (is_full and self._live[0].score * weight <= self._finished[-1][0]):
            self._live, self.best = [], [list(samples) for _, samples in self._finished]

    def position(self, beam: Beam) -> int:
        return len(self._job.prompt) + len(beam.samples) - 1

    def house(self, blocks: list[int]) -> bool:
        """Gives each new beam a last block of its own, out of the sequence's. False if those are too few."""
        if self._is_housed or not self._live:
            return True
        used = {block for beam in self._live for block in beam.blocks}
        # The prompt's full blocks are in every beam, so none that the prefix cache knows is ever spare.
        spare = [block for block in blocks if block not in used]
        starts_block = self.position(self._live[0]) % self._block_size == 0
        housed, taken = [], set()
        for beam in self._live:
            last = beam.blocks[-1]
            if not starts_block and last not in taken:
                taken.add(last)
                housed.append(beam)
            elif not spare:
                return False
            elif starts_block:
                housed.append(beam._replace(blocks=[*beam.blocks, spare.pop()]))
            else:
                housed.append(beam._replace(blocks=[*beam.blocks[:-1], spare.pop()], copied=last))
        self._live, self.due, self._is_housed = housed, list(housed), True
        return True
