"""A step as the device sees it, and what an attention back end does with it."""

from typing import NamedTuple, Protocol

import numpy as np
import torch

from baton.engine.kernels.interface import AttentionLayer, StepInput


class DeviceStep(NamedTuple):
    """The columns of a `StepInput`, as views of one int32 buffer, which one copy fills."""

    token_ids: torch.Tensor
    positions: torch.Tensor
    output_rows: torch.Tensor
    row_starts: torch.Tensor
    block_starts: torch.Tensor
    slots: torch.Tensor
    """Where each token's KV goes, as int64."""
    blocks: torch.Tensor
    """It runs to the buffer's end, so the other views depend only on the numbers of rows and sequences."""
    decodes: bool
    graphed: bool
    """A graph's buffer is used again for every step of that size."""


def pack(step: StepInput, block_size: int) -> np.ndarray:
    tables = np.repeat(step.block_starts[:-1], np.diff(step.row_starts))
    slots = step.blocks[tables + step.positions // block_size].astype(np.int64) * block_size
    columns = [(slots + step.positions % block_size).view(np.int32), *step]
    buffer = np.zeros(sum(_aligned(len(column)) for column in columns), np.int32)
    at = 0
    for column in columns:
        buffer[at : at + len(column)] = column
        at += _aligned(len(column))
    return buffer


def unpack(buffer: torch.Tensor, step: StepInput, graphed: bool) -> DeviceStep:
    views, at = [], 0
    for length in (2 * len(step.positions), *map(len, step[:-1])):
        views.append(buffer[at : at + length])
        at += _aligned(length)
    slots, token_ids, positions, output_rows, row_starts, block_starts = views
    columns = token_ids, positions, output_rows, row_starts, block_starts, slots.view(torch.int64), buffer[at:]
    return DeviceStep(*columns, step.decodes, graphed)


def _aligned(length: int) -> int:
    """Triton compiles a kernel anew for each way in which its pointers are or are not multiples of 16 bytes."""
    return length + -length % 4


class AttentionBackend(Protocol):
    name: str

    def plan(self, host: StepInput, step: DeviceStep) -> None:
        """Once before each step, and never inside a graph."""

    def forget_graphs(self) -> None:
        """The graphs recorded so far will not run again."""

    def attend(self, qkv: torch.Tensor, layer: AttentionLayer, step: DeviceStep) -> torch.Tensor:
        """Only the queries are read from `qkv`. They have been rotated, and the keys and values are in the cache."""
