"""Measures what a GPU has left for KV."""

import gc
from collections.abc import Callable

import torch

from baton.engine.core.scheduler import Chunk
from baton.engine.core.sequence import Sequence
from baton.engine.executor.model_runner import ModelRunner
from baton.engine.kv_cache.sizing import MemoryBudget
from baton.engine.sample.logits_processors import LogitsProcessors
from baton.engine.settings import EngineSettings
from baton.protocol.jobs import Job, SamplingParams
from baton.protocol.workers import Fingerprint

UNSEEN_BYTES = 1 << 30
"""What torch does not count: the CUDA context, kernels' code and NCCL's buffers."""


def gpu_budget(device: torch.device, settings: EngineSettings, used: int) -> MemoryBudget:
    """The share of the card, unless others have left less. `used` is what the model needs, loaded or not."""
    free, total = torch.cuda.mem_get_info(device)
    within_reach = free + torch.cuda.memory_reserved(device)
    return MemoryBudget(min(int(total * settings.gpu_memory_share), within_reach), used + UNSEEN_BYTES)


def measure_peak(device: torch.device, exercise: Callable[[], object]) -> int:
    """The most that torch holds on the device while the function runs. What it allocates is given back."""
    release_cached_memory()
    torch.cuda.reset_peak_memory_stats(device)
    exercise()
    torch.cuda.synchronize(device)
    peak = torch.cuda.max_memory_reserved(device)
    release_cached_memory()
    return peak


def release_cached_memory() -> None:
    """One small tensor in a large block that torch has kept would make all of that block count as used."""
    gc.collect()
    torch.cuda.empty_cache()


def run_largest_steps(
    runner: ModelRunner, settings: EngineSettings, max_length: int, vocab_size: int, block: int
) -> None:
    """The most tokens and the most outputs, with the costliest sampling, and then decode steps; all in one block.

    Every rank calls this by itself. It also compiles whatever kernels a request could need.
    """
    outputs, fingerprint = settings.max_step_outputs, Fingerprint("", "", "", "", "", settings.block_size)
    longest = min(max_length, -(-settings.step_tokens // outputs))
    decode_sizes = sorted({min(outputs, 4**power) for power in range(6)})
    steered = SamplingParams(0, 1, repetition_penalty=2, logit_bias={0: 1}, allowed_token_ids=(0,), logprobs=1)
    steps = [(outputs, longest, steered), *((size, 1, SamplingParams(0, 1)) for size in decode_sizes)]
    for count, length, sampling in steps:
        job = Job("", [0] * length, sampling)
        chunks = [Chunk(Sequence(job, fingerprint), 0, length, True) for _ in range(count)]
        for chunk in chunks:
            chunk.sequence.blocks = [block] * length
            chunk.sequence.logits_processors = (
                LogitsProcessors(job, {}, -(-vocab_size // 32)) if job.has_logits_processors else None
            )
        runner(chunks, lead=False)()
