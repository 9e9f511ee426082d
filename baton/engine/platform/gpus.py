"""Finds this host's GPUs, and assigns them to workers. It loads no torch, so the supervisor can use it too."""

import ctypes
import runpy
from collections import Counter
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from baton.engine.settings import EngineSettings
from baton.runtime.startup import StartupError


def count_gpus() -> int:
    """Counts the GPUs that CUDA sees, so it respects CUDA_VISIBLE_DEVICES."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    count = ctypes.c_int(0)
    return 0 if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)) else count.value


def torch_has_cuda() -> bool:
    spec = find_spec("torch")
    return bool(spec and spec.origin and runpy.run_path(str(Path(spec.origin).with_name("version.py")))["cuda"])


def settle_device(settings: EngineSettings) -> EngineSettings:
    """Resolves `--device auto`, and refuses GPU flags that cannot be honoured."""
    asked = "--device cuda" if settings.device == "cuda" else next(iter(settings.gpu_flags), None)
    if settings.device == "cpu" or settings.kernels in ("cpu", "reference"):
        if asked and settings.kernels != "gpu":
            raise StartupError(f"{asked} is for a GPU, but --device or --kernels asks for the CPU; leave one out")
        return replace(settings, device="cpu")
    count = count_gpus()
    if count and torch_has_cuda():
        return replace(settings, device="cuda")
    if count:
        raise StartupError(
            f"this machine has {count} GPUs, but its torch was built without CUDA; install a CUDA build, "
            "or use --device cpu"
        )
    if asked:
        raise StartupError(
            f"{asked} needs a GPU, and CUDA finds 0; check nvidia-smi and CUDA_VISIBLE_DEVICES, or leave the flag out"
        )
    return replace(settings, device="cpu")


def usable_gpus(settings: EngineSettings) -> list[int]:
    count = count_gpus()
    numbers = [str(number) for number in range(count)]
    if len(set(settings.gpus)) < len(settings.gpus) or not set(settings.gpus) <= set(numbers):
        raise StartupError(f"--gpus is {','.join(settings.gpus)}; name each GPU at most once, from 0 to {count - 1}")
    return [int(number) for number in settings.gpus or numbers]


class GpuShare(NamedTuple):
    gpus: list[int]
    fraction: float
    """The fraction of each GPU's memory that the worker may use."""


def share_out(gpus: list[int], prefill: list[int], decode: list[int]) -> list[GpuShare]:
    """Assigns GPUs to prefill and decode workers of these tensor-parallel sizes.

    Prefill workers take GPUs from the start of the list, and decode workers from its end. They share any that overlap.
    """
    for role, sizes in (("prefill", prefill), ("decode", decode)):
        if sum(sizes) > len(gpus):
            raise StartupError(
                f"{len(sizes)} {role} workers of {sizes[0]} GPUs each need {sum(sizes)}, and there are {len(gpus)}; "
                f"lower --{role} or --tensor-parallel-size"
            )
    left = iter(gpus[: sum(prefill)] + gpus[min(sum(prefill), len(gpus) - sum(decode)) :])
    shares = [[next(left) for _ in range(size)] for size in prefill + decode]
    users = Counter(gpu for share in shares for gpu in share)
    return [GpuShare(share, 1 / max(users[gpu] for gpu in share)) for share in shares]
