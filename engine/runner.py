"""Launches scheduled steps on a model."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from engine.device import current
from engine.insights import with_insights
from engine.kernels.interface import Backend, Run, StepInput
from engine.kv_cache import KvCache
from engine.models.interface import Model
from engine.models.shard import Shard
from engine.picture_rows import given_rows
from engine.sampler import sample
from engine.scheduler import Chunk
from engine.sequence import Sequence
from engine.team import RunStep
from protocol.jobs import Sample


class ModelRunner:
    def __init__(
        self,
        kernels: Backend[Any, Any],
        model: Model,
        adapters: dict[str, object],
        shard: Shard,
        cache: KvCache,
        max_length: int,
        block_size: int,
        image_token: int | None,
    ) -> None:
        self._image_token = image_token
        self.kernels = kernels
        self.forward = kernels.compile(model.forward, cache, max_length)
        self._model = model
        self._adapters = adapters
        self._shard = shard
        self._cache = cache
        self._block_size = block_size
        self._last_samples: Callable[[], list[Sample]] = list
        self._last_outputs: dict[Sequence, int] = {}

    def __call__(self, chunks: list[Chunk], lead: bool = True) -> Callable[[], list[Sample]]:
        """Without `lead`, the followers are not told, because each makes the same call itself."""
        step, team = self._describe(chunks), self._shard.team
        sampled = [chunk for chunk in chunks if chunk.samples]
        runs = _runs(chunks)
        copies = [(c.beam.copied, c.beam.blocks[-1]) for c in chunks if c.beam and c.beam.copied is not None]
        with current(self.kernels.device):
            self._model.given_rows = given_rows(chunks, self._image_token, self.kernels.device)
            if lead and team.size > 1:
                team.orders.tell(RunStep([bytearray(column.data) for column in step[1:]], runs, copies))
            logits = self._logits(step, runs, copies)
            for chunk in sampled:  # on a GPU, the step is running meanwhile
                self._catch_up(chunk)
            self._last_samples = samples = sample(logits, chunks, self.kernels.sampler)
            if any(chunk.sequence.job.sampling.wants_insights for chunk in chunks):
                samples = with_insights(samples, chunks, self.kernels.kept, self._model.routing)
        self._last_outputs = {chunk.sequence: row for row, chunk in enumerate(sampled)}
        return samples

    def _catch_up(self, chunk: Chunk) -> None:
        """Shows a job's steering the tokens that it has not seen, of which the last may come from a running step."""
        sequence = chunk.sequence
        if (steering := sequence.steering) and sequence.job.steers_by_answer:
            unseen = sequence.tokens[len(sequence.job.prompt) + len(steering.answer) :]
            if chunk.end > len(sequence.tokens):
                unseen.append(self._last_samples()[self._last_outputs[sequence]].token_id)
            steering.advance(unseen)

    def follow(self, order: RunStep) -> None:
        """A follower needs no tokens, because the leader hands it their embeddings."""
        columns = [np.frombuffer(data, np.int32) for data in order.columns]
        self._logits(StepInput(np.zeros_like(columns[0]), *columns), order.runs, order.copies)

    def _logits(self, step: StepInput, runs: list[tuple[int, int, str]], copies: list[tuple[int, int]]) -> torch.Tensor:
        if copies:
            self._cache.copy(*map(list, zip(*copies, strict=True)))
        logits = self.forward(step, [Run(start, end, self._adapters[digest]) for start, end, digest in runs])
        return self._shard.join(logits, self._shard.whole.vocab_size)

    def _describe(self, chunks: list[Chunk]) -> StepInput:
        token_ids: list[int] = []
        positions: list[int] = []
        blocks: list[int] = []
        row_starts, block_starts = [0], [0]
        output_rows: list[int] = []
        scored_rows: list[int] = []
        for chunk in chunks:
            sequence, start, end, samples, draft, beam = chunk
            if sequence.job.sampling.prompt_logprobs is not None:
                scored_rows += range(len(token_ids), len(token_ids) + len(chunk.scored))
            if beam:
                token_ids.append(beam.samples[-1].token_id)
            else:
                token_ids += sequence.tokens[start:end] or [-1 - self._last_outputs[sequence]]
            token_ids += draft
            positions += range(start, end + len(draft))
            blocks += (beam or sequence).blocks[: -(-(end + len(draft)) // self._block_size)]
            row_starts.append(len(token_ids))
            block_starts.append(len(blocks))
            if samples:
                output_rows += range(len(token_ids) - 1 - len(draft), len(token_ids))
        columns = token_ids, positions, output_rows + scored_rows, row_starts, block_starts, blocks
        return StepInput(*(np.array(column, np.int32) for column in columns))


def _runs(chunks: list[Chunk]) -> list[tuple[int, int, str]]:
    """The rows that have an adapter, and its digest."""
    runs: list[tuple[int, int, str]] = []
    end = 0
    for chunk in chunks:
        start, end = end, end + chunk.num_rows
        if digest := chunk.sequence.job.adapter:
            runs.append((runs.pop()[0] if runs and runs[-1][1:] == (start, digest) else start, end, digest))
    return runs
