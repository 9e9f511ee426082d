"""Adds to a step what its images and audio need: their embeddings, their positions and what their rows may see."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from baton.engine.core.scheduler import Chunk
from baton.engine.kernels.interface import StepInput
from baton.engine.models.architecture import Architecture
from baton.protocol.jobs import MultiModalItem


class _Part(NamedTuple):
    """The placeholders of one item that a step computes."""

    mm_item: MultiModalItem
    rows: NDArray[np.int64]
    """Their rows in the step."""
    indices: NDArray[np.int64]
    """Their numbers among all of the item's placeholders."""
    last_position: int
    """The position of the item's last placeholder in its sequence."""
    embeddings: bytes


class MediaPlanner:
    def __init__(self, architecture: Architecture, max_length: int) -> None:
        self._media, self._max_length = architecture.media, max_length
        self._hidden_size = architecture.shape.hidden_size
        pad = getattr(architecture.config.get_text_config(), "pad_token_id", None) or 0
        self._filler = pad if 0 <= pad < architecture.shape.vocab_size else 0
        """Placeholders are looked up as this token. That matters to Gemma 4, whose layers have embeddings too."""

    def plan(self, step: StepInput, chunks: list[Chunk]) -> tuple[StepInput, NDArray[np.float32] | None]:
        """Returns the step with its columns for media, and the embeddings of its `media_rows`."""
        placed = [each for each in zip(chunks, step.row_starts.tolist(), strict=False) if each[0].sequence.job.mm_items]
        if not placed:
            return step, None
        if self._media.has_mrope:
            step = step._replace(rope_positions=_text_positions(step, placed))
        if not (parts := [part for chunk, first_row in placed for part in self._parts(chunk, first_row)]):
            return step, None
        rows = np.concatenate([part.rows for part in parts]).astype(np.int32)
        step.token_ids[rows] = self._filler
        step = step._replace(media_rows=rows)
        if self._media.has_mrope:
            step = step._replace(grid_positions=np.concatenate([_grid_positions(step, part) for part in parts]).ravel())
            step.rope_positions[rows] = self._max_length + np.arange(len(rows))
        if bidirectional := [part for part in parts if part.mm_item.is_bidirectional]:
            step = step._replace(last_visible=step.positions.copy())
            for part in bidirectional:
                step.last_visible[part.rows] = part.last_position
        shape = -1, 1 + self._media.deepstack_layers, self._hidden_size
        return step, np.concatenate(
            [np.frombuffer(part.embeddings, np.float32).reshape(shape)[part.indices] for part in parts]
        )

    def _parts(self, chunk: Chunk, first_row: int) -> Iterator[_Part]:
        sequence = chunk.sequence
        for index, mm_item in enumerate(sequence.job.mm_items):
            if chunk.start < mm_item.end and mm_item.start < chunk.end:
                tokens = np.array(sequence.tokens[mm_item.start : mm_item.end])
                positions = mm_item.start + np.flatnonzero(tokens == self._media.tokens[mm_item.modality].placeholder)
                if len(inside := np.flatnonzero((chunk.start <= positions) & (positions < chunk.end))):
                    rows = first_row + positions[inside] - chunk.start
                    yield _Part(mm_item, rows, inside, int(positions[-1]), sequence.embeddings[index])


def _text_positions(step: StepInput, placed: list[tuple[Chunk, int]]) -> NDArray[np.int32]:
    """With M-RoPE an image takes another number of positions than it has tokens, so later text moves."""
    positions = step.positions.copy()
    for chunk, first_row in placed:
        for mm_item in chunk.sequence.job.mm_items:
            assert mm_item.grid
            first_after = first_row + max(0, mm_item.end - chunk.start)
            positions[first_after : first_row + chunk.num_rows] -= mm_item.rows - mm_item.grid.span
    return positions


def _grid_positions(step: StepInput, part: _Part) -> NDArray[np.int32]:
    """Returns each placeholder's time, row and column, all counted from the position at which its image starts."""
    start, grid = step.rope_positions[part.rows] - part.indices, part.mm_item.grid
    assert grid
    row, column = np.divmod(part.indices, grid.width)
    return np.stack([start + grid.time, start + row, start + column], axis=1).astype(np.int32)
