"""Finds the rows of a step that stand for parts of pictures."""

import numpy as np
import torch

from baton.engine.core.scheduler import Chunk
from baton.engine.platform.device import upload


def embedding_rows(
    chunks: list[Chunk], image_token: int | None, device: torch.device
) -> tuple[torch.Tensor, torch.Tensor] | None:
    """Their numbers, and their embeddings."""
    rows, embeddings, first_row = [], [], 0
    for chunk in chunks if image_token is not None else ():
        sequence = chunk.sequence
        for index, mm_item in enumerate(sequence.job.mm_items):
            if chunk.start < mm_item.end and mm_item.start < chunk.end:
                tokens = np.array(sequence.tokens[mm_item.start : mm_item.end])
                places = mm_item.start + np.flatnonzero(tokens == image_token)
                inside = (chunk.start <= places) & (places < chunk.end)
                rows.append(first_row + places[inside] - chunk.start)
                embeddings.append(
                    np.frombuffer(sequence.embeddings[index], np.float32).reshape(len(places), -1)[inside]
                )
        first_row += chunk.num_rows
    return (upload(np.concatenate(rows), device), upload(np.concatenate(embeddings), device)) if rows else None
