"""Compiles FlashInfer's attention kernels ahead of time, so that no worker has to when it starts.

It needs nvcc but no GPU. FLASHINFER_CUDA_ARCH_LIST names the cards, as in "8.0 9.0a". The libraries go
into FlashInfer's own package, where it looks before it compiles anything. The CUDA image runs it:

    python -m baton.engine.kernels.gpu.precompile --dtypes bfloat16 --head-sizes 128
"""

import argparse
import os
import shutil
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from itertools import product
from pathlib import Path
from typing import Any

import torch

from baton.engine.kernels.gpu.flashinfer_backend import HEAD_SIZES, import_flashinfer

_CORES_PER_MODULE = 8


def modules(dtypes: list[str], head_sizes: list[int], windows: list[bool], with_fa3: bool) -> Iterator[Any]:
    """Yields FlashInfer's spec of each module that `FlashInferBackend` can ask for with such models."""
    import_flashinfer()
    aot = import_module("flashinfer.aot")
    for name, size, has_window in product(dtypes, head_sizes, windows):
        dtype = getattr(torch, name)
        for kv_dtype in (dtype, torch.float8_e4m3fn):  # Decode on tensor cores uses FA2's prefill module too.
            yield from aot.gen_fa2(dtype, kv_dtype, size, size, has_window, False, prefill_only=True)
        if with_fa3:
            yield from aot.gen_fa3(dtype, dtype, dtype, size, size, has_window, False)


def build(wanted: Iterable[Any], folder: Path | None = None) -> Iterator[Path]:
    """Compiles the modules that are not installed, and yields each library: in FlashInfer's cache, or in `folder`."""

    def one(module: Any) -> Path:
        if module.is_aot:
            return Path(module.aot_path)
        module.build(verbose=False)
        if folder is None:
            return Path(module.jit_library_path)
        (folder / module.name).mkdir(parents=True, exist_ok=True)
        return Path(shutil.copy(module.jit_library_path, folder / module.name))

    with ThreadPoolExecutor(max(1, (os.cpu_count() or 1) // _CORES_PER_MODULE)) as threads:
        yield from threads.map(one, wanted)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--dtypes", nargs="+", choices=["bfloat16", "float16"], default=["bfloat16", "float16"])
    parser.add_argument("--head-sizes", nargs="+", type=int, choices=HEAD_SIZES, default=HEAD_SIZES)
    parser.add_argument("--no-sliding-window", action="store_true", help="Leave out the kernels for sliding windows")
    flags = parser.parse_args()
    if not (cards := os.environ.get("FLASHINFER_CUDA_ARCH_LIST", "").split()):
        parser.error('set FLASHINFER_CUDA_ARCH_LIST to the compute capabilities to build for, such as "8.0 9.0a"')
    windows = [False] if flags.no_sliding_window else [False, True]
    wanted = list(modules(flags.dtypes, flags.head_sizes, windows, any(card.startswith("9.0") for card in cards)))
    for library in build(wanted, import_module("flashinfer.jit.env").FLASHINFER_AOT_DIR):
        print(library, flush=True)


if __name__ == "__main__":
    main()
