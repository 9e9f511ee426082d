"""Finds the rows of a step that stand for parts of pictures."""

import numpy as np
import torch

from engine.device import upload
from engine.scheduler import Chunk


def given_rows(
    chunks: list[Chunk], image_token: int | None, device: torch.device
) -> tuple[torch.Tensor, torch.Tensor] | None:
    """Their numbers, and their embeddings."""
    rows, embeddings, first_row = [], [], 0
    for chunk in chunks if image_token is not None else ():
        sequence = chunk.sequence
        for index, picture in enumerate(sequence.job.pictures):
            if chunk.start < picture.end and picture.start < chunk.end:
                tokens = np.array(sequence.tokens[picture.start : picture.end])
                places = picture.start + np.flatnonzero(tokens == image_token)
                inside = (chunk.start <= places) & (places < chunk.end)
                rows.append(first_row + places[inside] - chunk.start)
                embeddings.append(
                    np.frombuffer(sequence.embeddings[index], np.float32).reshape(len(places), -1)[inside]
                )
        first_row += chunk.num_rows
    return (upload(np.concatenate(rows), device), upload(np.concatenate(embeddings), device)) if rows else None
