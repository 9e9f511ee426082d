"""The parts of an engine, as a worker sees them. None of these types needs a real model behind it."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from baton.engine.core.scheduler import Scheduler
from baton.engine.executor.overlap import OverlapExecutor
from baton.engine.platform.host import PrefillSignal
from baton.protocol.jobs import Job
from baton.protocol.model_spec import WeightSource
from baton.protocol.workers import Fingerprint, TextAssets

if TYPE_CHECKING:
    from torch import Tensor

    from baton.engine.lora.adapter import LoRAAdapter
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


class Holder(Protocol):
    """Weights, adapters and the pool's memory. The methods block, and raise `StartupError` with the reason."""

    weights: WeightSource | None
    adapters: dict[str, object]
    """By digest."""

    @property
    def kv_encoding(self) -> str:
        """For the fingerprint. New weights may bring new scales for FP8 KV."""

    def check(self, source: WeightSource) -> WeightSource:
        """Reads all of a checkpoint, and gives it with its digest. Like the next two, it may run beside a step."""

    def check_adapter(self, source: WeightSource) -> WeightSource: ...

    def read_adapter(self, source: WeightSource) -> "LoRAAdapter": ...

    def add_adapter(self, adapter: "LoRAAdapter") -> None:
        """Between two steps."""

    def drop_adapter(self, digest: str) -> None: ...

    def hold(self, source: WeightSource | None, has_kv: bool) -> None:
        """From now on these weights, or none. No block may be in use, and what all blocks held is lost."""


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
    executor: Holder | None = None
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
