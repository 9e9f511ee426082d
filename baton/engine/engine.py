"""The parts of an engine that a worker uses. The simulator builds one too, with no model behind it."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from baton.engine.core.scheduler import Scheduler
from baton.engine.core.sequence import Sequence
from baton.engine.executor.overlap import OverlapExecutor
from baton.engine.platform.host import PrefillSignal
from baton.protocol.jobs import POOLING_SAMPLING, Job, MultiModalItem, extra_positions
from baton.protocol.workers import Fingerprint, TextAssets

if TYPE_CHECKING:
    from torch import Tensor

    from baton.engine.executor.executor import Executor
    from baton.engine.multimodal.encoder import MultiModalEncoder
    from baton.engine.sample.logits_processors import LogitsProcessorsFactory

MAX_SEGMENT_BYTES = 16 << 20


class KVBlockIO(Protocol):
    """Reads and writes KV blocks as bytes, for KV transfer.

    The methods block. They may run on another thread during a step, as long as the caller holds the blocks.
    """

    block_bytes: int
    """The KV of one block's tokens in all layers."""
    group_bytes: list[int]
    """The size of a block of each group of layers. The last group is the recurrent state, if the model has one."""
    segment_bytes: int
    """The best number of bytes to send in one message. It is at most `MAX_SEGMENT_BYTES`."""

    def read(self, blocks: list[int], on_device: bool, group: int = 0) -> "memoryview | Tensor": ...

    def write(self, blocks: list[int], payload: "memoryview | Tensor", group: int = 0) -> None: ...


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
    """It is set only on the CPU kernels, where the workers of a host lend each other cores."""
    executor: "Executor | None" = None
    """A simulated engine has no executor."""
    has_experts: bool = False
    mm_encoder: "MultiModalEncoder | None" = None
    warnings: tuple[str, ...] = ()
    """The reasons why the kernels are slower than they could be on this machine."""

    def _takes(self, job: Job, mm_item: MultiModalItem) -> bool:
        own, tokens = self.text.media_tokens.get(mm_item.modality), job.prompt[mm_item.start : mm_item.end]
        return bool(own and self.mm_encoder and tokens.count(own.placeholder) == mm_item.rows)

    def request_fault(self, sequence: Sequence, decodes: bool) -> str | None:
        """Returns what is wrong with the request itself, where only a worker can tell. Such a job is not retried."""
        job, step_tokens = sequence.job, self.scheduler.max_num_batched_tokens
        if not self.scheduler.kv.could_ever_hold(sequence, decodes):
            return "its beams could outgrow a worker's KV pool; lower max_tokens or n"
        if job.sampling.beams and self.fingerprint.is_long(job.max_length - 1) != self.fingerprint.is_long(
            job.num_tokens
        ):
            limit = self.fingerprint.long_rope_after
            return f"a beam search cannot grow past {limit} tokens, where the model's RoPE changes"
        longest_image = max((each.end - each.start for each in job.mm_items if each.is_bidirectional), default=0)
        if longest_image > step_tokens:
            return f"an image's {longest_image} tokens must fit into one step; raise --max-num-batched-tokens"
        if longest_image and job.sampling.prompt_logprobs is not None:
            return "this model lets an image's tokens see later ones, so a prompt with an image has no logprobs"
        return None

    def rejection_reason(self, job: Job, decodes: bool) -> str | None:
        """Returns the reason why this engine could never run the job, or None if it can."""
        length = (job.max_length if decodes else job.num_tokens) + extra_positions(job.mm_items)
        if length > self.max_model_len:
            return f"the job may reach {length} tokens, and this worker holds at most {self.max_model_len}"
        if (job.pooling is None) != (self.text.pooling is None):
            return "the job is for another kind of model"
        if job.pooling and (job.sampling != POOLING_SAMPLING or job.grammar or job.is_probe):
            return "a pooling job samples nothing"
        if len(job.generated) >= job.sampling.max_tokens:
            return "the job has already generated all its tokens"
        if job.is_probe and (job.generated or job.sampling.max_tokens > 1):
            return "nothing can be generated from a probe's KV"
        if not all(self._takes(job, mm_item) for mm_item in job.mm_items):
            return "the job has an image or audio that is not for this model"
        sampling = job.sampling
        if sampling.beams and not sampling.logprobs:
            return "a beam search needs logprobs, which are its candidates"
        named = (*sampling.stop_token_ids, *sampling.allowed_token_ids, *sampling.logit_bias)
        if max((*job.prompt, *job.generated, *named)) >= self.text.vocab_size:
            return "the job has a token id outside the vocabulary"
        return None
