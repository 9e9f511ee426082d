"""Paged attention from FlashInfer: FA2 for decode, and FA3 for prefill where the GPU supports it."""

import os
import sys
import sysconfig
from importlib import import_module
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch

from baton.engine.kernels.gpu.step import DeviceStep
from baton.engine.kernels.interface import AttentionLayer, StepInput
from baton.engine.model_shape import ModelShape
from baton.engine.platform.device import marker, pinned
from baton.engine.settings import EngineSettings

HEAD_SIZES = (64, 128, 256)
_MIN_WORKSPACE = 384 << 20

PrefillKernel = Literal["fa2", "fa3"]


def import_flashinfer() -> Any:
    """Imports FlashInfer, after putting ninja and cuRAND's header (for FA3) on its compiler's search paths.

    Pip installs both where the compiler would not look.
    """
    headers = [str(found.parent) for folder in sys.path for found in Path(folder).glob("nvidia/*/include/curand.h")]
    for variable, folders in (("PATH", [sysconfig.get_path("scripts")]), ("CPLUS_INCLUDE_PATH", headers)):
        searched = dict.fromkeys([*filter(None, os.environ.get(variable, "").split(os.pathsep)), *folders])
        if searched:
            os.environ[variable] = os.pathsep.join(searched)
    return import_module("flashinfer")


class FlashInferBackend:
    """Sends a step's leading one-token sequences to a decode wrapper, and the others to a prefill wrapper.

    FA3 could run them all, but it would spend a tile of 128 rows on each head of a one-token sequence.
    """

    name = "flashinfer"

    def __init__(
        self,
        flashinfer: Any,
        shape: ModelShape,
        dtypes: tuple[torch.dtype, torch.dtype],
        device: torch.device,
        settings: EngineSettings,
        prefill_kernel: PrefillKernel,
    ) -> None:
        """`dtypes` are those of the queries and of the cache."""
        self._flashinfer = flashinfer
        self._shape = shape
        self._device = device
        self._block_size = settings.block_size
        self._prefill_kernel = prefill_kernel
        self._options = {"q_data_type": dtypes[0], "kv_data_type": dtypes[1]}
        # A CUDA graph's plan may split every sequence, and keeps float32 partial results for 16 rows of each head.
        partial_results = 2 * settings.max_step_outputs * shape.num_heads * 16 * (shape.head_size + 1) * 4
        self._workspace = torch.zeros(max(_MIN_WORKSPACE, partial_results), dtype=torch.uint8, device=device)
        self._decode_wrappers: dict[tuple[int | None, int], Any] = {}
        self._prefill_wrappers: dict[int | None, Any] = {}
        self._num_decodes = 0
        self._last_plan = marker(device)

    def drop_graphs(self) -> None:
        self._decode_wrappers.clear()

    def _decode_wrapper(self, window: int | None, step: DeviceStep) -> Any:
        """Returns the wrapper for a sliding window. Each holds one plan, so each CUDA graph size needs its own too."""
        key = window, len(step.token_ids) if step.graphed else 0
        if key not in self._decode_wrappers:
            # FA2 on tensor cores takes any number of queries to a KV head.
            options: dict[str, Any] = {"kv_layout": "NHD", "backend": "fa2", "use_tensor_cores": True}
            if step.graphed:
                options |= {
                    "use_cuda_graph": True,
                    "paged_kv_indptr_buffer": torch.zeros_like(step.block_starts),
                    "paged_kv_indices_buffer": step.blocks,
                    "paged_kv_last_page_len_buffer": torch.zeros_like(step.positions),
                }
            self._decode_wrappers[key] = self._flashinfer.BatchDecodeWithPagedKVCacheWrapper(self._workspace, **options)
        return self._decode_wrappers[key]

    def _prefill_wrapper(self, window: int | None) -> Any:
        if window not in self._prefill_wrappers:
            self._prefill_wrappers[window] = self._flashinfer.BatchPrefillWithPagedKVCacheWrapper(
                self._workspace, kv_layout="NHD", backend=self._prefill_kernel
            )
        return self._prefill_wrappers[window]

    def plan(self, host: StepInput, step: DeviceStep) -> None:
        count = len(host.row_starts) - 1
        decodes = self._num_decodes = int((host.row_starts[1:] == np.arange(1, count + 1)).sum())
        self._last_plan()  # The last plan must have left its pinned buffer before the next one overwrites it.
        for window in set(self._shape.windows):
            options = {**self._options, "window_left": window - 1 if window else -1}
            if decodes:
                self._decode_wrapper(window, step).plan(*self._pages(host, step, 0, decodes), **options)
            if decodes < count:
                rows = pinned(host.row_starts[decodes:] - decodes, self._device)
                pages = self._pages(host, step, decodes, count)
                self._prefill_wrapper(window).plan(rows, *pages, causal=True, **options)
        self._last_plan = marker(self._device)

    def _pages(self, host: StepInput, step: DeviceStep, first: int, end: int) -> tuple[torch.Tensor | int, ...]:
        """Returns the arguments of a plan that describe the KV of the sequences from `first` to `end`."""
        shape, starts = self._shape, host.block_starts[first : end + 1]
        last_page_lengths = host.positions[host.row_starts[first + 1 : end + 1] - 1] % self._block_size + 1
        # FlashInfer reads the starts and lengths on the host, and would wait for a device to hand them back.
        return (
            pinned(starts - starts[0], self._device),
            step.blocks[int(starts[0]) : int(starts[-1])],
            pinned(last_page_lengths, self._device),
            *(shape.num_heads, shape.num_kv_heads, shape.head_size, self._block_size),
        )

    def attend(self, qkv: torch.Tensor, layer: AttentionLayer, step: DeviceStep) -> torch.Tensor:
        shape, decodes = self._shape, self._num_decodes
        queries = qkv.view(len(qkv), -1, shape.head_size)[:, : shape.num_heads]
        pages = layer.blocks.view(-1, self._block_size, 2, shape.num_kv_heads, shape.head_size).unbind(2)
        out = qkv.new_empty(queries.shape)
        scales = {"k_scale": layer.kv_scales.key, "v_scale": layer.kv_scales.value}
        if decodes:
            self._decode_wrapper(layer.window, step).run(queries[:decodes], pages, out=out[:decodes], **scales)
        if decodes < len(qkv):
            self._prefill_wrapper(layer.window).run(queries[decodes:], pages, out=out[decodes:], **scales)
        return out.flatten(1)
