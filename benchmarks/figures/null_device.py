"""A GPU that computes nothing, so that all the time that a step takes is CPU overhead.

Tensors live on torch's `meta` device, kernels and graphs are launched into nothing, and tokens come back at random.
`python -m baton.benchmarks.figures.null_device SECONDS ...` is the `baton` command on it, with steps of that length.
"""

import runpy
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from triton.runtime.jit import KernelInterface

import baton.engine.builder
import baton.engine.kernels.gpu.kernels  # noqa: F401
from baton.engine.platform import device as cuda

DEVICE = torch.device("meta")
_TOKEN_IDS = range(1000, 30_000)
Listener = Callable[[str, tuple[Any, ...]], None]
"""Called with the name and the arguments of each kernel or CUDA graph that is launched."""


@contextmanager
def replacing_in_engine(**stand_ins: object) -> Iterator[None]:
    """Replaces these names of `baton/engine/platform/device.py` in each module of the engine that has imported them."""
    originals = {name: getattr(cuda, name) for name in stand_ins}
    with ExitStack() as stack:
        for module in [module for name, module in sys.modules.items() if name.startswith("baton.engine.")]:
            for name, stand_in in stand_ins.items():
                if vars(module).get(name) is originals[name]:
                    stack.enter_context(mock.patch.object(module, name, stand_in))
        yield


@contextmanager
def null_device(
    step_seconds: float = 0.0, launched: Listener = lambda *_: None, token_ids: range = _TOKEN_IDS
) -> Iterator[None]:
    """Replaces the GPU inside the `with` block. Each step's tokens come `step_seconds` after the previous step's."""
    step_ends = 0.0

    def download(tensor: torch.Tensor) -> Callable[[], torch.Tensor]:
        def result() -> torch.Tensor:
            nonlocal step_ends
            step_ends = max(step_ends + step_seconds, time.monotonic())
            time.sleep(max(0.0, step_ends - time.monotonic()))
            return torch.randint(token_ids.start, token_ids.stop, tensor.shape).to(tensor.dtype)

        return result

    def capture(function: Callable[[], None]) -> Callable[[], None]:
        function()
        return lambda: launched("graph", ())

    def wrapper(*_: object, **__: object) -> object:
        return SimpleNamespace(plan=lambda *_, **__: None, run=lambda q, kv, out, **_: launched("run", (q, *kv, out)))

    def kernel_with_grid(kernel: Any, _grid: object) -> Callable[..., None]:
        return lambda *arguments, **named: launched(kernel.fn.__name__, (*arguments, *named.values()))

    flashinfer = SimpleNamespace(
        BatchDecodeWithPagedKVCacheWrapper=wrapper, BatchPrefillWithPagedKVCacheWrapper=wrapper
    )
    with (
        replacing_in_engine(download=download, GraphPool=lambda _: SimpleNamespace(capture=capture)),
        mock.patch.object(KernelInterface, "__getitem__", kernel_with_grid),
        mock.patch("baton.engine.kernels.gpu.attention_selector.import_flashinfer", lambda: flashinfer),
    ):
        yield


if __name__ == "__main__":
    with null_device(float(sys.argv.pop(1))), mock.patch("baton.launch.engine.choose_device", lambda *_: DEVICE):
        runpy.run_module("baton", run_name="__main__")
