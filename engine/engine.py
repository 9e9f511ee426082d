"""The parts of an engine, as a worker sees them. None of these types needs a real model behind it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from engine.scheduler import Chunk, Scheduler
from protocol.jobs import Job, Sample
from protocol.workers import Fingerprint, TextAssets


class BlockBytes(Protocol):
    block_bytes: int

    def read(self, blocks: list[int]) -> memoryview: ...

    def write(self, blocks: list[int], data: memoryview) -> None: ...


@dataclass(frozen=True)
class Engine:
    scheduler: Scheduler
    run: Callable[[list[Chunk]], list[Sample]]
    """Computes a step. It touches only the chunks' own blocks, so it may run on another thread."""
    cache: BlockBytes
    fingerprint: Fingerprint
    text: TextAssets
    max_model_len: int
    kernels: str

    def objection(self, job: Job, decodes: bool) -> str | None:
        """Why this engine could never run the job, if so."""
        if (length := job.max_length if decodes else job.num_tokens) > self.max_model_len:
            return f"the job may reach {length} tokens, and this worker holds at most {self.max_model_len}"
        if len(job.generated) >= job.sampling.max_tokens:
            return "the job has already generated all its tokens"
        if max(job.prompt + job.generated) >= self.text.vocab_size:
            return "the job has a token id outside the vocabulary"
        return None
