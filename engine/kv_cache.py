"""The memory behind the block pool, and blocks as bytes."""

import numpy as np
import torch


class KvCache:
    """[layer, block, element]. What the elements of a block mean is up to the kernel back end."""

    def __init__(self, num_layers: int, num_blocks: int, block_elements: int, dtype: torch.dtype) -> None:
        # NumPy asks for huge pages, and the system gives memory only as blocks are first written.
        self._bytes = aligned_bytes(num_layers * num_blocks * block_elements * dtype.itemsize)
        self._bytes = self._bytes.reshape(num_layers, num_blocks, -1)
        self._tensor = torch.from_numpy(self._bytes).view(dtype)
        self.block_bytes = num_layers * block_elements * dtype.itemsize

    def layer(self, index: int) -> torch.Tensor:
        return self._tensor[index]

    def read(self, blocks: list[int]) -> memoryview:
        """A copy of every layer of these blocks."""
        return self._bytes.take(blocks, axis=1).reshape(-1).data

    def write(self, blocks: list[int], data: memoryview) -> None:
        self._bytes[:, blocks] = np.frombuffer(data, np.uint8).reshape(len(self._bytes), len(blocks), -1)


def aligned_bytes(count: int) -> np.ndarray:
    """Zeroes that start on a cache line."""
    spare = np.zeros(count + 64, np.uint8)
    start = -spare.ctypes.data % 64
    return spare[start : start + count]
