"""Builds an engine from a checkpoint folder."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
import torch
import xxhash

from engine.block_pool import BlockPool
from engine.engine import Engine
from engine.host import CoreShare, free_memory, return_freed_memory
from engine.kernels.cpu import CpuKernels
from engine.kernels.interface import Kernels
from engine.kernels.native_library import usable_builds
from engine.kernels.reference import ReferenceKernels
from engine.kv_cache import KvCache
from engine.models.llama import Llama
from engine.models.shape import read_shape
from engine.runner import ModelRunner
from engine.scheduler import Scheduler
from engine.settings import EngineSettings
from engine.sizing import plan_sizes
from engine.text_assets import read_text_assets
from engine.weights import Weights
from protocol.startup import StartupError
from protocol.workers import Fingerprint

log = logging.getLogger(__name__)


def load_engine(
    folder: Path, settings: EngineSettings, cores: CoreShare, progress: Callable[[float], None] = lambda _: None
) -> Engine:
    """Everything that can be checked is checked before the weights are read."""
    shape = read_shape(folder)
    weights = Weights(folder, progress)
    text = read_text_assets(folder, shape.vocab_size)
    dtype = weights.stored_dtype if settings.dtype == "auto" else getattr(torch, settings.dtype)
    kv_dtype = torch.float32 if dtype == torch.float32 else torch.float16
    if settings.kv_cache_dtype != "auto":
        kv_dtype = getattr(torch, settings.kv_cache_dtype)
    kernels = _choose_kernels(settings, dtype, cores)

    weight_bytes = weights.num_parameters * (4 if isinstance(kernels, ReferenceKernels) else dtype.itemsize)
    activation_bytes = shape.activation_bytes(settings.max_num_batched_tokens, settings.max_step_outputs)
    block_elements = kernels.block_elements(shape)
    num_blocks, max_model_len = plan_sizes(
        settings,
        memory=settings.memory_share_mib << 20 if settings.memory_share_mib else free_memory(),
        model_bytes=weight_bytes + activation_bytes,
        block_bytes=shape.num_layers * block_elements * kv_dtype.itemsize,
        max_positions=shape.max_positions,
    )
    if settings.max_model_len is None and max_model_len < shape.max_positions:
        log.warning("the KV pool limits requests to %d of the model's %d tokens", max_model_len, shape.max_positions)
    cache = KvCache(shape.num_layers, num_blocks, block_elements, kv_dtype)
    model = Llama(kernels, shape, weights, cache, max_model_len)
    fingerprint = Fingerprint(
        weights=weights.digest(msgspec.msgpack.encode(shape)),
        dtype=str(dtype).removeprefix("torch."),
        tokenizer=xxhash.xxh3_128_hexdigest(msgspec.msgpack.encode(text, order="sorted")),
        kv_dtype=str(kv_dtype).removeprefix("torch."),
        kv_layout=kernels.kv_layout,
        block_size=settings.block_size,
    )
    scheduler = Scheduler(
        BlockPool(num_blocks), settings.block_size, settings.max_num_seqs, settings.max_num_batched_tokens
    )
    runner = ModelRunner(kernels, model.forward, settings.block_size)
    return_freed_memory()
    return Engine(scheduler, runner, cache, fingerprint, text, max_model_len, kernels.name)


def _choose_kernels(settings: EngineSettings, dtype: torch.dtype, cores: CoreShare) -> Kernels[Any, Any]:
    if settings.kernels != "reference":
        if builds := usable_builds():
            torch.set_num_threads(1)  # torch's own threads would spin on cores that are lent out
            limits = settings.max_num_batched_tokens, settings.max_step_outputs
            return CpuKernels(builds[-1], dtype, settings.block_size, *limits, cores)
        problem = "the CPU kernels were not built; install a C++ compiler, then install Baton again"
        if settings.kernels == "cpu":
            raise StartupError(problem)
        log.warning("running on the slow reference kernels: %s", problem)
    torch.set_num_threads(sum(core.owned for core in cores.cores))
    return ReferenceKernels(dtype, settings.block_size)
