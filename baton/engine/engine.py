"""The parts of an engine, as a worker sees them. None of these types needs a real model behind it."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from baton.engine.core.scheduler import Scheduler
from baton.engine.executor.overlap import OverlapExecutor
from baton.engine.platform.host import PrefillSignal
from baton.protocol.jobs import Job
from baton.protocol.workers import Fingerprint, TextAssets

if TYPE_CHECKING:
    from torch import Tensor

    from baton.engine.executor.executor import Executor
    from baton.engine.multimodal.vision_encoder import VisionEncoder
    from baton.engine.sample.logits_processors import LogitsProcessorsFactory

MAX_SEGMENT_BYTES = 16 << 20


class KVBlockIO(Protocol):
    """The methods block. They may run on another thread, beside a step, while the caller holds the blocks."""

    block_bytes: int
    segment_bytes: int
    """How much is best sent at a time. It is at most `MAX_SEGMENT_BYTES`."""

    def read(self, blocks: list[int], on_device: bool) -> "memoryview | Tensor": ...

    def write(self, blocks: list[int], payload: "memoryview | Tensor") -> None: ...


@dataclass
class Engine:
    scheduler: Scheduler
    overlap: OverlapExecutor
    cache: KVBlockIO
    fingerprint: Fingerprint
    text: TextAssets
    max_model_len: int
    kernels: str
    logits_processors_factory: "LogitsProcessorsFactory"
    prefill_signal: PrefillSignal | None = None
    """Where steps run on cores that workers lend each other."""
    executor: "Executor | None" = None
    """A simulated engine has none."""
    has_experts: bool = False
    vision_encoder: "VisionEncoder | None" = None
    warnings: tuple[str, ...] = ()
    """Why its kernels are slower than they could be here."""

    def objection(self, job: Job, decodes: bool) -> str | None:
        """Why this engine could never run the job, if so."""
        if (length := job.max_length if decodes else job.num_tokens) > self.max_model_len:
            return f"the job may reach {length} tokens, and this worker holds at most {self.max_model_len}"
        if len(job.generated) >= job.sampling.max_tokens:
            return "the job has already generated all its tokens"
        if job.is_probe and (job.generated or job.sampling.max_tokens > 1):
            return "nothing can be generated from a probe's KV"
        for mm_item in job.mm_items:
            if (
                job.prompt[mm_item.start : mm_item.end].count(self.text.image_token or -1) != mm_item.rows
                or not self.vision_encoder
            ):
                return "the job has a picture that is not for this model"
        sampling = job.sampling
        if sampling.beams and not sampling.logprobs:
            return "a beam search needs logprobs, which are its candidates"
        named = (*sampling.stop_token_ids, *sampling.allowed_token_ids, *sampling.logit_bias)
        if max((*job.prompt, *job.generated, *named)) >= self.text.vocab_size:
            return "the job has a token id outside the vocabulary"
        return None
