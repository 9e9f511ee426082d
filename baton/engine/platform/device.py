"""What the engine needs of CUDA's runtime: copies that hold up no step, events, streams and graphs.

On a CPU each has a plain equivalent. The tests put stand-ins behind this module to prove how the engine uses it.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import numpy as np
import torch


def current(device: torch.device) -> AbstractContextManager[object]:
    """Each thread has a current GPU of its own, on which Triton and FlashInfer launch."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def compute_capability(device: torch.device) -> tuple[int, int]:
    """Triton's interpreter counts as a Hopper card, since it runs every kernel."""
    return torch.cuda.get_device_capability(device) if device.type == "cuda" else (9, 0)


def pinned(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """A host tensor from which a copy does not block. torch reuses its memory only once that copy is done."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory() if device.type == "cuda" else tensor


def upload(array: np.ndarray, device: torch.device) -> torch.Tensor:
    return pinned(array, device).to(device, non_blocking=True)


def marker(device: torch.device) -> Callable[[], None]:
    """The function waits for the work that has been launched so far, and for nothing later."""
    if device.type != "cuda":
        return lambda: None
    event = torch.cuda.Event()
    event.record()
    return event.synchronize


def download(tensor: torch.Tensor) -> Callable[[], torch.Tensor]:
    """Begins a copy to the host. The function waits for it."""
    host = tensor.to("cpu", non_blocking=True)  # torch pins the target of such a copy
    wait = marker(tensor.device)

    def result() -> torch.Tensor:
        wait()
        return host

    return result


class SideStream:
    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    @contextmanager
    def running(self) -> Iterator[None]:
        """What the block launches runs beside the steps, and is done when the block ends."""
        if self._stream is None:
            yield
            return
        with current(self._stream.device), torch.cuda.stream(self._stream):
            yield
            self._stream.synchronize()


class GraphPool:
    """Captures CUDA graphs that share their memory, so only one of them may run at a time."""

    def __init__(self, device: torch.device) -> None:
        self._pool = torch.cuda.graph_pool_handle() if device.type == "cuda" else None

    def capture(self, function: Callable[[], None]) -> Callable[[], object]:
        """Gives a function that repeats its work on the device."""
        if self._pool is None:
            return function
        graph = torch.cuda.CUDAGraph()
        # NCCL's watchdog thread may call into CUDA meanwhile.
        with torch.cuda.graph(graph, self._pool, capture_error_mode="thread_local"):
            function()
        return graph.replay
