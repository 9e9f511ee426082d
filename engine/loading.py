"""Builds an engine from a checkpoint folder. Under tensor parallelism every rank does the same, in step."""

import logging
from dataclasses import dataclass, field, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import msgspec
import torch
import xxhash
from msgspec import structs

from engine.block_pool import BlockPool
from engine.copier import Copier
from engine.device import current
from engine.engine import Engine
from engine.gpu_memory import gpu_budget, measure_peak, release_cached_memory
from engine.holder import ModelHolder
from engine.host import CoreShare, Neighbours, free_memory, keep_transfer_buffers, return_freed_memory
from engine.kernels.cpu import CpuKernels
from engine.kernels.cpu_eager import EagerCpuKernels
from engine.kernels.cpu_library import CpuLibrary
from engine.kernels.interface import Backend
from engine.kernels.native_library import usable_builds
from engine.kernels.reference import ReferenceKernels
from engine.kv_range import fits_float16
from engine.models.architecture import read_architecture
from engine.models.shape import ModelShape
from engine.models.shard import Shard
from engine.models.vision import Eyes
from engine.pipeline import Pipeline
from engine.processors import load_processors
from engine.scheduler import Scheduler
from engine.settings import EngineSettings
from engine.sizing import RUNTIME_BYTES, Memory, Sizes, plan_sizes
from engine.steering import Steerings
from engine.team import Team
from engine.text_assets import read_text_assets
from engine.weights import Weights
from protocol.startup import StartupError, first_line
from protocol.workers import Fingerprint

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Place:
    """Where one rank runs."""

    cores: CoreShare
    device: torch.device = torch.device("cpu")  # noqa: RUF009 (it cannot change)
    team: Team = field(default_factory=Team)


def load_engine(folder: Path, settings: EngineSettings, place: Place, weights: Weights) -> Engine:
    try:
        with current(place.device):
            if place.device.type == "cuda":
                release_cached_memory()
            return _Loader(folder, settings, place, weights).load()
    except torch.OutOfMemoryError as error:
        raise StartupError(
            f"the GPU ran out of memory at start ({'. '.join(first_line(error).split('. ')[1:3])}); "
            "lower --max-num-batched-tokens, --max-num-seqs or --gpu-memory-utilization"
        ) from None


class _Loader:
    def __init__(self, folder: Path, settings: EngineSettings, place: Place, weights: Weights) -> None:
        self.folder, self.settings, self.place, self.weights = folder, settings, place, weights
        self.architecture = architecture = read_architecture(folder, settings)
        self.shard = shard = Shard(architecture.shape, place.team)
        self.processors = load_processors(settings.logits_processors)
        self.text = read_text_assets(folder, shard.whole.vocab_size, settings, tuple(self.processors))
        if architecture.has_vision:
            self.text = structs.replace(
                self.text, image_token=architecture.image_token, blindness=architecture.blindness
            )
        self.dtype = weights.stored_dtype if settings.dtype == "auto" else getattr(torch, settings.dtype)
        kv_dtype = self._kv_dtype()
        if settings.quantization == "int8":
            self.dtype = torch.int8
        kernels = partial(_choose_kernels, settings, shard.shape, architecture.is_native, self.dtype, kv_dtype, place)
        tokenizer = self.text.tokenizer_json
        self.holder = ModelHolder(architecture, settings, shard, self.dtype, kv_dtype, kernels, tokenizer)
        if architecture.image_token is not None:
            holder = self.holder
            holder.eyes = Eyes(folder, architecture, place.device)
            holder.eyes.weights = lambda: holder.weights

    def _kv_dtype(self) -> torch.dtype:
        kv_dtype: torch.dtype = self.dtype
        if (asked := self.settings.kv_cache_dtype) != "auto":
            kv_dtype = torch.float8_e4m3fn if asked.startswith("fp8") else getattr(torch, asked)
        elif not self.settings.uses_gpu_kernels and self.dtype != torch.float32:
            kv_dtype = torch.float16 if fits_float16(self.weights, self.architecture) else torch.float32
        return kv_dtype

    def load(self) -> Engine:
        """Everything that can be checked is checked before the weights are read."""
        settings, device, whole, holder = self.settings, self.place.device, self.shard.whole, self.holder
        for warning in holder.kernels.warnings:
            log.warning("%s", warning)
        sizes = self._plan(self._estimate())
        if (
            not self.architecture.is_native
            and (staged := self.weights.staged_bytes * self.place.team.size) > free_memory()
        ):
            raise self.architecture.refusal(
                f"loading it takes {staged / 2**30:.1f} GiB of the host's memory; free some"
            )
        holder.longest = settings.max_model_len or whole.max_positions if device.type == "cuda" else sizes.max_model_len
        holder.load(self.weights)
        fingerprint = self._fingerprint(holder.agree(self.weights).digest)
        if not self.architecture.is_native:
            holder.try_out()
        if device.type == "cuda":
            if holder.eyes and not self.place.team.rank:  # later, the KV pool would have its memory
                holder.eyes.load(self.folder)
            log.info("warming up, and measuring the memory that steps need")
            sizes = self._plan(gpu_budget(device, settings, measure_peak(device, self._exercise)))
        if settings.max_model_len is None and sizes.max_model_len < whole.max_positions:
            limits = sizes.max_model_len, whole.max_positions
            log.warning("the KV pool limits requests to %d of the model's %d tokens", *limits)
        holder.start(sizes.num_blocks)
        scheduler = Scheduler(
            BlockPool(sizes.num_blocks), settings.block_size, settings.sequences, settings.step_tokens
        )
        scheduler.max_draft = 0 if settings.uses_gpu_kernels else settings.num_speculative_tokens
        steer = Steerings(self.text, self.processors)
        return_freed_memory()
        keep_transfer_buffers()
        return Engine(
            scheduler,
            Pipeline(holder.launch, holder.kernels.overlaps),
            Copier(holder.cache, self.shard),
            fingerprint,
            self.text,
            sizes.max_model_len,
            holder.kernels.name,
            steer,
            Neighbours(self.place.cores) if isinstance(holder.kernels, CpuLibrary) else None,
            holder,
            holder.has_experts,
            holder.eyes,
            holder.kernels.warnings,
        )

    def _exercise(self) -> None:
        self.holder.start(0)
        self.holder.stop()

    def _estimate(self) -> Memory:
        settings, size = self.settings, self.place.team.size
        if self.place.device.type == "cuda":
            return gpu_budget(self.place.device, settings, self.weights.device_bytes(self.dtype) // size)
        itemsize = 4 if isinstance(self.holder.kernels, ReferenceKernels) else self.dtype.itemsize
        weight_bytes = self.weights.num_parameters * itemsize // size
        activation_bytes = self.shard.shape.activation_bytes(settings.step_tokens, settings.max_step_outputs)
        available = settings.memory_share_mib << 20 if settings.memory_share_mib else free_memory()
        return Memory(available // size, weight_bytes + activation_bytes + RUNTIME_BYTES)

    def _plan(self, memory: Memory) -> Sizes:
        """For the rank with the least to spare, so that all come to the same answer."""
        tightest = min(self.place.team.share(memory, Memory), key=lambda each: each.available - each.needed)
        return plan_sizes(self.settings, tightest, self.holder.cache.block_bytes, self.shard.whole.max_positions)

    def _fingerprint(self, weights: str) -> Fingerprint:
        return Fingerprint(
            weights=weights,
            dtype=str(self.dtype).removeprefix("torch."),
            tokenizer=xxhash.xxh3_128_hexdigest(msgspec.msgpack.encode(self.text, order="sorted")),
            kv_dtype=self.holder.kv_encoding,
            kv_layout=self.holder.kernels.kv_layout,
            block_size=self.settings.block_size,
        )


def _choose_kernels(
    settings: EngineSettings,
    shape: ModelShape,
    is_native: bool,
    dtype: torch.dtype,
    kv_dtype: torch.dtype,
    place: Place,
) -> Backend[Any, Any]:
    own_cores = sum(core.owned for core in place.cores.cores)
    if settings.uses_gpu_kernels:
        torch.set_num_threads(min(own_cores, 4))  # they only help to load
        if not find_spec("triton"):
            raise StartupError(
                "the GPU kernels need Triton, which is not installed; install Baton with its `cuda` extra"
            )
        from engine.kernels.gpu.choice import AttentionChoice
        from engine.kernels.gpu.kernels import GpuKernels

        attention = AttentionChoice(settings, shape, dtype, kv_dtype, place.device, is_native)
        # A model's own code may wait for the device, which a graph cannot.
        settings = settings if is_native else replace(settings, enforce_eager=True)
        return GpuKernels(place.device, dtype, attention, settings)
    warnings: tuple[str, ...] = ()
    if settings.kernels != "reference":
        if builds := usable_builds():
            torch.set_num_threads(1)  # torch's own threads would spin on cores that are lent out
            if not is_native:
                return EagerCpuKernels(builds[-1], dtype, settings.block_size, place.cores)
            limits = settings.step_tokens, settings.max_step_outputs
            return CpuKernels(builds[-1], dtype, settings.block_size, *limits, place.cores)
        problem = "the CPU kernels were not built; install a C++ compiler, then install Baton again"
        if settings.kernels == "cpu":
            raise StartupError(problem)
        warnings = (f"running on the slow reference kernels, because {problem}",)
    torch.set_num_threads(own_cores)
    return ReferenceKernels(dtype, settings.block_size, warnings)
