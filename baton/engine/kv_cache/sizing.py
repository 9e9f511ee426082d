"""Chooses the number of KV blocks and the longest context from the settings and the free memory."""

from typing import NamedTuple

from baton.engine.settings import EngineSettings
from baton.runtime.startup import StartupError

RUNTIME_BYTES = 400 << 20
"""The host memory that is set aside for Python, torch and KV transfers in flight."""
_DEFAULT_POOL_BYTES = 4 << 30
_SHORTEST_USEFUL_CONTEXT = 256


class MemoryBudget(NamedTuple):
    available: int
    needed: int
    """The bytes that are needed for everything except the KV cache."""


class PoolSizes(NamedTuple):
    num_blocks: int
    max_model_len: int


def plan_sizes(settings: EngineSettings, memory: MemoryBudget, block_bytes: int, max_positions: int) -> PoolSizes:
    """Sizes the pool so that the longest request fits in it alone, which lets every accepted request finish."""
    block_size, context = settings.block_size, settings.max_model_len or max_positions
    if context > max_positions:
        raise StartupError(f"--max-model-len {context} is more than the model's {max_positions} positions; lower it")
    spare, on_gpu = memory.available - memory.needed, settings.device == "cuda"
    context_blocks = -(-context // block_size)
    if settings.kv_cache_tokens is not None:
        needed = num_blocks = settings.kv_cache_tokens // block_size
        advice = ["lower --kv-cache-tokens"]
        if settings.max_model_len and num_blocks < context_blocks:
            raise StartupError(
                f"--max-model-len {context} can never fit in a pool of {num_blocks * block_size} tokens; "
                "lower it, or raise --kv-cache-tokens"
            )
    else:
        needed = -(-(settings.max_model_len or min(context, _SHORTEST_USEFUL_CONTEXT)) // block_size)
        # A CPU host has other things to run: take a quarter of what is spare, or more if one context needs it.
        comfortable = min(min(spare // 4, _DEFAULT_POOL_BYTES) // block_bytes, settings.sequences * context_blocks)
        one_context = min(context_blocks, spare * 3 // 4 // block_bytes)
        num_blocks = spare // block_bytes if on_gpu else max(needed, one_context, comfortable)
        advice = ["lower --max-model-len"] if settings.max_model_len else []
    if needed * block_bytes > spare:
        advice += ["raise --gpu-memory-utilization or --tensor-parallel-size"] if on_gpu else ["free some memory"]
        kind = "GPU memory" if on_gpu else "memory"
        raise StartupError(
            f"not enough {kind}: a worker needs {_gib(memory.needed)} for the model and its steps, "
            f"and {_gib(needed * block_bytes)} for {needed * block_size} tokens of KV, "
            f"but has {_gib(memory.available)}; {', '.join(advice)}, run fewer workers (--prefill 0), "
            "lower --max-num-batched-tokens, or use a smaller model"
        )
    return PoolSizes(num_blocks, min(context, num_blocks * block_size))


def _gib(count: int) -> str:
    return f"{count / 2**30:.2f} GiB"
