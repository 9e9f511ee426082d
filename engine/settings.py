"""The engine's settings."""

from dataclasses import dataclass
from typing import Annotated, Literal

from protocol.startup import StartupError


@dataclass(frozen=True)
class EngineSettings:
    revision: Annotated[str | None, "Branch, tag or commit of a Hugging Face model"] = None
    dtype: Annotated[
        Literal["auto", "bfloat16", "float16", "float32"], "How weights are stored; auto follows the checkpoint"
    ] = "auto"
    kv_cache_dtype: Annotated[
        Literal["auto", "float16", "float32"], "How KV is stored; auto is float16 unless the weights are float32"
    ] = "auto"
    kernels: Annotated[
        Literal["auto", "cpu", "reference"], "Kernel back end; auto is cpu, or reference if those were not built"
    ] = "auto"
    max_model_len: Annotated[
        int | None, "Most tokens of prompt and answer together; by default what the model and the KV pool allow", 2
    ] = None
    kv_cache_tokens: Annotated[int | None, "Size of each worker's KV pool; by default sized from free memory", 16] = (
        None
    )
    block_size: Annotated[int, "Tokens in a KV block, a multiple of 16", 16] = 16
    max_num_seqs: Annotated[int, "Most requests that a worker holds at once", 1] = 64
    max_num_batched_tokens: Annotated[int, "Most tokens in one step", 1] = 240
    core_share: Annotated[
        str | None,
        "I/N: this worker owns the I-th of N parts of the cores and borrows the rest while they are idle; "
        "by default 1/2 for prefill and 2/2 for decode",
    ] = None
    memory_share_mib: Annotated[int | None, "Memory that this worker may use; by default all that is free", 1] = None

    @property
    def max_step_outputs(self) -> int:
        return min(self.max_num_seqs, self.max_num_batched_tokens)

    def __post_init__(self) -> None:
        if self.block_size % 16:
            raise StartupError(f"--block-size {self.block_size} is not a multiple of 16")
        if self.kv_cache_tokens is not None and self.kv_cache_tokens < self.block_size:
            raise StartupError(f"--kv-cache-tokens {self.kv_cache_tokens} is less than one block; raise it")
