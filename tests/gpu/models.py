"""Tiny models on the GPU back end, and checks of their answers that hold however a GPU rounds."""

import torch

from baton.engine.core.sequence import Sequence
from baton.engine.kernels.sampling import ReferenceSampler, SamplingMetadata
from baton.engine.sample.apply_processors import process_logits
from baton.engine.sample.sampler import noise_key
from tests.gpu.conftest import DEVICE, HEAD_SIZE
from tests.models.oracle import logprobs_of
from tests.support.engines import load

SIZES = {"head_dim": HEAD_SIZE, "num_attention_heads": 2, "num_key_value_heads": 1, "dtype": torch.float16}
FAMILIES = {
    "qwen2": {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1},  # biases, and two windows
    "qwen3": {"tie_word_embeddings": True},
}
TOLERANCE = 0.05
"""Of a logprob in float16, against float32."""


def on_device(folder, backend, **settings):
    defaults = {"device": DEVICE, "kernels": "gpu", "attention_backend": backend, "max_num_seqs": 4}
    return load(folder, **defaults | settings)


def all_logprobs(*answers):
    """Of samples that have the whole vocabulary as their alternatives."""
    return torch.tensor([[value for _, value in sorted(each.alternatives)] for answer in answers for each in answer])


def assert_right_at_every_position(engine, job, samples, oracle):
    """The logprobs are the oracle's for the answer so far, and the token is what the reference draws from them."""
    tokens, logprobs, reference = [each.token_id for each in samples], all_logprobs(samples), ReferenceSampler()
    torch.testing.assert_close(logprobs, logprobs_of(oracle, job.prompt, tokens), atol=TOLERANCE, rtol=0)
    sequence, options = Sequence(job, engine.fingerprint), job.sampling
    sequence.logits_processors = engine.logits_processors_factory(job)
    for position, token in enumerate(tokens):
        logits = process_logits(logprobs[position, None], [(sequence, len(job.prompt) + position)], reference)
        draw = SamplingMetadata(noise_key(options.seed, 0, position), options.temperature, options.top_p, options.top_k)
        assert reference.sample(logits, [draw]).item() == token, f"at position {position}"
        sequence.logits_processors.advance([token])


def assert_greedy(answer, prompt, oracle, length):
    """Of an answer through HTTP: every token is the oracle's best, or tied with it to within rounding."""
    tokens = answer["token_ids"]
    expected = logprobs_of(oracle, prompt, tokens)
    own = expected[range(length), tokens]
    torch.testing.assert_close(torch.tensor(answer["logprobs"]), own, atol=TOLERANCE, rtol=0)
    torch.testing.assert_close(own, expected.max(1).values, atol=2 * TOLERANCE, rtol=0)
