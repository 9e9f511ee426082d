"""Measures memory bandwidth. Decode reads every weight once for each token, so this limits its speed."""

import ctypes
import time
from collections.abc import Callable

import numpy as np
import torch


def read_bandwidth(num_bytes: int, threads: int = 1) -> float:
    """Returns bytes per second, by the fastest of several ways to read, since a slow way would flatter the engine."""
    torch.set_num_threads(threads)
    array = np.ones(num_bytes // 4 // 1024 * 1024, np.float32)  # on huge pages, as the weights are
    values, vector = torch.from_numpy(array), torch.ones(1024)
    methods: list[Callable[[], object]] = [
        lambda: ctypes.CDLL(None).memchr(ctypes.c_void_p(array.ctypes.data), 7, ctypes.c_size_t(array.nbytes)),
        values.sum,
        lambda: torch.dot(*values.chunk(2)),
        lambda: values.view(-1, 1024) @ vector,
    ]
    return array.nbytes / min(_seconds(method) for method in methods for _ in range(10))


def _seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start
