"""Copies to and from a device without holding up its steps. On a CPU they are plain assignments."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import numpy as np
import torch


def current(device: torch.device) -> AbstractContextManager[object]:
    """Each thread has a current GPU of its own, on which Triton and FlashInfer launch."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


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
