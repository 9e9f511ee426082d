"""Finds the rows of a step that are image placeholders, whose embeddings come from the vision encoder."""

import numpy as np
import torch

from baton.engine.core.scheduler import Chunk
from baton.engine.platform.device import upload


def embedding_rows(
    chunks: list[Chunk], image_token: int | None, device: torch.device
) -> tuple[torch.Tensor, torch.Tensor] | None:
    """Returns the indices of the placeholder rows and their embeddings, or None if the step has none."""
    rows, embeddings, first_row = [], [], 0
    for chunk in chunks if image_token is not None else ():
        sequence = chunk.sequence
        for index, mm_item in enumerate(sequence.job.mm_items):
            if chunk.start < mm_item.end and mm_item.start < chunk.end:
                tokens = np.array(sequence.tokens[mm_item.start : mm_item.end])
                positions = mm_item.start + np.flatnonzero(tokens == image_token)
                inside = (chunk.start <= positions) & (positions < chunk.end)
                rows.append(first_row + positions[inside] - chunk.start)
                embeddings.append(
                    np.frombuffer(sequence.embeddings[index], np.float32).reshape(len(positions), -1)[inside]
                )
        first_row += chunk.num_rows
    return (upload(np.concatenate(rows), device), upload(np.concatenate(embeddings), device)) if rows else None
