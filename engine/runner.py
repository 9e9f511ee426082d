"""Launches scheduled steps on a model."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from engine.device import current
from engine.kernels.interface import Kernels, StepInput
from engine.kv_cache import KvCache
from engine.models.shard import Shard
from engine.sampler import sample
from engine.scheduler import Chunk
from engine.sequence import Sequence
from engine.team import RunStep
from protocol.jobs import Sample


class ModelRunner:
    def __init__(
        self,
        kernels: Kernels[Any, Any],
        forward: Callable[[], Any],
        shard: Shard,
        cache: KvCache,
        max_length: int,
        block_size: int,
    ) -> None:
        self.kernels = kernels
        self._forward = kernels.compile(forward, cache, max_length)
        self._shard = shard
        self._block_size = block_size
        self._last_samples: Callable[[], list[Sample]] = list
        self._last_outputs: dict[Sequence, int] = {}

    def __call__(self, chunks: list[Chunk], lead: bool = True) -> Callable[[], list[Sample]]:
        """Without `lead`, the followers are not told, because each makes the same call itself."""
        step, team = self._describe(chunks), self._shard.team
        sampled = [chunk for chunk in chunks if chunk.samples]
        with current(self.kernels.device):
            if lead and team.size > 1:
                with team.ordering(RunStep([bytearray(column.data) for column in step[1:]])):
                    logits = self._logits(step)
            else:
                logits = self._logits(step)
            for chunk in sampled:  # on a GPU, the step is running meanwhile
                self._catch_up(chunk)
            self._last_samples = sample(logits, chunks, self.kernels.sample)
        self._last_outputs = {chunk.sequence: row for row, chunk in enumerate(sampled)}
        return self._last_samples

    def _catch_up(self, chunk: Chunk) -> None:
        """Shows a job's steering the tokens that it has not seen, of which the last may come from a running step."""
        sequence = chunk.sequence
        if (steering := sequence.steering) and sequence.job.steers_by_answer:
            unseen = sequence.tokens[len(sequence.job.prompt) + steering.answer_length :]
            if chunk.end > len(sequence.tokens):
                unseen.append(self._last_samples()[self._last_outputs[sequence]].token_id)
            steering.advance(unseen)

    def follow(self, order: RunStep) -> None:
        """A follower needs no tokens, because the leader hands it their embeddings."""
        columns = [np.frombuffer(data, np.int32) for data in order.columns]
        self._logits(StepInput(np.zeros_like(columns[0]), *columns))

    def _logits(self, step: StepInput) -> torch.Tensor:
        return self._shard.join_logits(self._forward(step))

    def _describe(self, chunks: list[Chunk]) -> StepInput:
        token_ids: list[int] = []
        positions: list[int] = []
        blocks: list[int] = []
        row_starts, block_starts = [0], [0]
        output_rows: list[int] = []
        scored_rows: list[int] = []
        for chunk in chunks:
            sequence, start, end, samples, draft = chunk
            scored_rows += range(len(token_ids), len(token_ids) + len(chunk.scored))
            token_ids += sequence.tokens[start:end] or [-1 - self._last_outputs[sequence]]
            token_ids += draft
            positions += range(start, end + len(draft))
            blocks += sequence.blocks[: -(-(end + len(draft)) // self._block_size)]
            row_starts.append(len(token_ids))
            block_starts.append(len(blocks))
            if samples:
                output_rows += range(len(token_ids) - 1 - len(draft), len(token_ids))
        columns = token_ids, positions, output_rows + scored_rows, row_starts, block_starts, blocks
        return StepInput(*(np.array(column, np.int32) for column in columns))
