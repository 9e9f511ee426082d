"""Launches scheduled steps on a model."""

from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
import torch

from engine.device import current
from engine.kernels.interface import Kernels, StepInput
from engine.kv_cache import KvCache
from engine.models.shard import Shard
from engine.sampler import sample
from engine.scheduler import Chunk
from engine.sequence import Sequence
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
        self._last_outputs: dict[Sequence, int] = {}

    def __call__(self, chunks: list[Chunk]) -> Callable[[], list[Sample]]:
        step, team = self.describe(chunks), self._shard.team
        if team.size > 1:
            team.steps.tell([column.data for column in step[1:]])
        return self.run(step, [chunk for chunk in chunks if chunk.samples])

    def run(self, step: StepInput, sampled: list[Chunk]) -> Callable[[], list[Sample]]:
        self._last_outputs = {chunk.sequence: row for row, chunk in enumerate(sampled)}
        with current(self.kernels.device):
            return sample(self._logits(step), sampled, self.kernels.sample)

    def follow(self) -> NoReturn:
        """A follower needs no tokens, because the leader hands it their embeddings."""
        with current(self.kernels.device):
            while True:
                columns = [np.frombuffer(data, np.int32) for data in self._shard.team.steps.hear(list[bytearray])]
                self._logits(StepInput(np.zeros_like(columns[0]), *columns))

    def _logits(self, step: StepInput) -> torch.Tensor:
        return self._shard.join_logits(self._forward(step))

    def describe(self, chunks: list[Chunk]) -> StepInput:
        token_ids: list[int] = []
        positions: list[int] = []
        blocks: list[int] = []
        output_rows, row_starts, block_starts = [], [0], [0]
        for sequence, start, end, samples in chunks:
            token_ids += sequence.tokens[start:end] or [-1 - self._last_outputs[sequence]]
            positions += range(start, end)
            blocks += sequence.blocks[: -(-end // self._block_size)]
            row_starts.append(len(token_ids))
            block_starts.append(len(blocks))
            if samples:
                output_rows.append(len(token_ids) - 1)
        columns = token_ids, positions, output_rows, row_starts, block_starts, blocks
        return StepInput(*(np.array(column, np.int32) for column in columns))
