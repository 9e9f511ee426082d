"""An engine that only takes the time that a real one would. A worker runs it as it runs any other."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import xxhash
from msgspec import msgpack, structs

from baton.benchmarks.simulation.profile import Profile, Work
from baton.engine.checkpoint.architecture import read_architecture
from baton.engine.checkpoint.text_assets import read_text_assets
from baton.engine.core.scheduler import Chunk
from baton.engine.engine import Engine
from baton.engine.executor.overlap import OverlapExecutor
from baton.engine.sample.logits_processors import LogitsProcessorsFactory
from baton.engine.settings import EngineSettings
from baton.protocol.jobs import Sample

if TYPE_CHECKING:
    from torch import Tensor


class _NoBytes:
    """The hand-off runs as usual, with a byte for each block."""

    block_bytes, segment_bytes = 1, 1 << 16

    def read(self, blocks: list[int], on_device: bool) -> memoryview:
        return memoryview(bytes(len(blocks)))

    def write(self, blocks: list[int], payload: "memoryview | Tensor") -> None:
        """No step reads them."""


def simulated_engine(folder: Path, settings: EngineSettings, profile: Profile) -> Engine:
    """Only the tokenizer and the template are the model's. The answers are noise, decided by the seed."""
    text = read_text_assets(folder, read_architecture(folder, settings).shape.vocab_size, settings)

    def noise(chunk: Chunk) -> int:
        job = chunk.sequence.job
        return (job.sampling.seed + job.sampling.choice + 7919 * chunk.end) % text.vocab_size

    def launch(chunks: list[Chunk]) -> Callable[[], list[Sample]]:
        time.sleep(profile.timing.seconds(Work.of(chunks)))
        sampled = [
            Sample(noise(chunk), None if chunk.sequence.job.sampling.logprobs is None else 0.0)
            for chunk in chunks
            if chunk.samples
        ]
        return lambda: sampled + [Sample(token_id, 0.0) for chunk in chunks for token_id in chunk.scored]

    tokenizer = xxhash.xxh3_128_hexdigest(msgpack.encode(("simulated", text), order="sorted"))
    return Engine(
        scheduler=profile.scheduler(),
        overlap=OverlapExecutor(launch, overlaps=False),
        cache=_NoBytes(),
        fingerprint=structs.replace(profile.fingerprint, tokenizer=tokenizer),
        text=text,
        max_model_len=profile.max_model_len,
        kernels="simulated",
        logits_processors_factory=LogitsProcessorsFactory(text, {}),
    )
