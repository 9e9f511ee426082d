"""Decode steps as CUDA graphs, one for each of a few batch sizes. A smaller batch is padded."""

from bisect import bisect_left
from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from engine.device import pinned
from engine.kernels.gpu.step import DeviceStep, Fused, pack, unpack
from engine.kernels.interface import StepInput
from engine.kv_cache import KvCache

_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512)


class Graphs:
    def __init__(
        self,
        forward: Callable[[DeviceStep], torch.Tensor],
        fused: Fused,
        cache: KvCache,
        block_size: int,
        max_sequences: int,
        max_length: int,
    ) -> None:
        self.largest = min(max_sequences, _SIZES[-1])
        self._sizes = [*(size for size in _SIZES if size < self.largest), self.largest]
        self._fused = fused
        self._device = device = cache.device
        self._block_size = block_size
        self._spare_block = cache.spare_block
        self._pool = torch.cuda.graph_pool_handle() if device.type == "cuda" else None
        nothing = StepInput(*(np.zeros(length, np.int32) for length in (0, 0, 0, 1, 1, 0)))
        room = len(pack(self._padded(nothing, self.largest), block_size)) + self.largest * -(-max_length // block_size)
        self._buffer = torch.zeros(room, dtype=torch.int32, device=device)
        self._steps: dict[int, DeviceStep] = {}
        self._replays: dict[int, Callable[[], object]] = {}
        for size in reversed(self._sizes):  # so that the smaller ones fit into the memory of the largest
            step = self._steps[size] = unpack(self._buffer, self._padded(nothing, size), graphed=True)
            self._prepare(nothing, size)
            logits = forward(step)  # nothing can be compiled or tuned while a graph is recorded
            if size == self.largest:
                self._logits = torch.empty_like(logits)
            self._replays[size] = self._record(partial(_keep_result, forward, step, self._logits[:size]))

    def _record(self, function: Callable[[], None]) -> Callable[[], object]:
        if self._pool is None:  # a CPU repeats the call: like a graph, it then sees only the buffer's new contents
            return function
        graph = torch.cuda.CUDAGraph()
        # NCCL's watchdog thread may call into CUDA meanwhile.
        with torch.cuda.graph(graph, self._pool, capture_error_mode="thread_local"):
            function()
        return graph.replay

    def __call__(self, step: StepInput) -> torch.Tensor:
        count = len(step.token_ids)
        size = self._sizes[bisect_left(self._sizes, count)]
        self._prepare(step, size)
        self._replays[size]()
        return self._logits[:count]

    def _prepare(self, step: StepInput, size: int) -> None:
        padded = self._padded(step, size)
        packed = pinned(pack(padded, self._block_size), self._device)
        self._buffer[: len(packed)].copy_(packed, non_blocking=True)
        self._fused.plan(padded, self._steps[size])

    def _padded(self, step: StepInput, size: int) -> StepInput:
        """Each spare row is a sequence of one token, in a block that belongs to nobody."""
        zeros, rows = np.zeros(size - len(step.token_ids), np.int32), np.arange(size + 1, dtype=np.int32)
        return StepInput(
            token_ids=np.concatenate([step.token_ids, zeros]),
            positions=np.concatenate([step.positions, zeros]),
            output_rows=rows[:-1],
            row_starts=rows,
            block_starts=np.concatenate([step.block_starts, len(step.blocks) + rows[1 : len(zeros) + 1]]),
            blocks=np.concatenate([step.blocks, zeros + self._spare_block]),
        )


def _keep_result(forward: Callable[[DeviceStep], torch.Tensor], step: DeviceStep, logits: torch.Tensor) -> None:
    logits.copy_(forward(step))
