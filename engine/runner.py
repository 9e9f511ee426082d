"""Runs one scheduled step on a model."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from engine.kernels.interface import Kernels, StepInput
from engine.sampler import sample
from engine.scheduler import Chunk
from protocol.jobs import Sample


class ModelRunner:
    def __init__(self, kernels: Kernels[Any, Any], forward: Callable[[], Any], block_size: int) -> None:
        self.kernels = kernels
        self._forward = kernels.compile(forward)
        self._block_size = block_size

    def __call__(self, chunks: list[Chunk]) -> list[Sample]:
        logits = self.logits(chunks)
        sequences = [chunk.sequence for chunk in chunks if chunk.samples]
        return sample(logits, sequences, self.kernels.sample) if sequences else []

    def logits(self, chunks: list[Chunk]) -> torch.Tensor:
        """Computes the chunks' KV. The result has a row for each that samples, and lasts until the next step."""
        token_ids: list[int] = []
        positions: list[int] = []
        blocks: list[int] = []
        output_rows, row_starts, block_starts = [], [0], [0]
        for sequence, start, end, samples in chunks:
            token_ids += sequence.tokens[start:end]
            positions += range(start, end)
            blocks += sequence.blocks[: -(-end // self._block_size)]
            row_starts.append(len(token_ids))
            block_starts.append(len(blocks))
            if samples:
                output_rows.append(len(token_ids) - 1)
        columns = token_ids, positions, output_rows, row_starts, block_starts, blocks
        return self._forward(StepInput(*(np.array(column, np.int32) for column in columns)))
