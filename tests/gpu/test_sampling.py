"""The sampling kernels against the reference."""

import numpy as np
import pytest
import torch

from baton.engine.kernels.sampling import ReferenceSampler, SamplingMetadata, TokenLists
from baton.protocol.failures import NOT_FINITE
from tests.gpu.conftest import DEVICE, ON_GPU
from tests.gpu.models import SIZES, on_device
from tests.models.test_not_finite import BAD_TOKEN, faults, save_overflowing
from tests.support.engines import job
from tests.support.sampling_cases import awkward_logits, random_draws

LLAMA_VOCAB = 128256
reference = ReferenceSampler()


@pytest.fixture
def sampler():
    from baton.engine.kernels.gpu.sampler import GpuSampler

    return GpuSampler(torch.device(DEVICE), 256)


@pytest.mark.parametrize(("size", "rows"), [(1, 4), (7, 24), (331, 40), (20_000, 40), (LLAMA_VOCAB, 4)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_device_draws_what_the_reference_draws(sampler, size, rows, dtype):
    rows = 256 if ON_GPU else rows // (4 // dtype.itemsize)
    logits, draws = awkward_logits(rows, size).to(dtype), random_draws(rows, size)
    assert sampler.sample(logits.to(DEVICE), draws).tolist() == reference.sample(logits, draws).tolist()


@pytest.mark.parametrize("top_k", [2, 6, 7, 8, 9000])
def test_top_k_is_exact_when_the_best_tokens_share_a_lane_or_outnumber_the_lanes(sampler, top_k):
    """At this temperature the noise alone decides, so the token just outside would often win."""
    logits = torch.randn(8 * 4096, generator=torch.Generator().manual_seed(0))
    logits[5::4096] += 10
    noise_only = [SamplingMetadata(key, 1e4, 1, top_k) for key in range(200)]
    wider = reference.sample(
        logits.expand(200, -1), [each._replace(top_k=top_k + 1 + top_k // 10) for each in noise_only]
    )
    expected = reference.sample(logits.expand(200, -1), noise_only)
    telling = [*(wider != expected).nonzero()[:1, 0].tolist(), int(logits[expected].argmin())]
    assert len(telling) == 2
    drawn = sampler.sample(logits.repeat(2, 1).to(DEVICE), [noise_only[row] for row in telling])
    assert drawn.tolist() == expected[telling].tolist()


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_logits_that_are_not_numbers_still_give_a_token(sampler, value):
    logits = torch.full((4, 37), value, device=DEVICE)
    logits[2:, 5] = 0
    assert all(
        0 <= token < 37
        for token in sampler.sample(logits, [SamplingMetadata(5, 1, 0.9, 3), SamplingMetadata(5, 0, 1, 0)] * 2).tolist()
    )


def test_a_job_whose_logits_are_not_finite_fails_alone(tmp_path, backend):
    engine = on_device(save_overflowing(tmp_path, **SIZES | {"dtype": torch.bfloat16}), backend, dtype="float16")
    jobs = [job([5, BAD_TOKEN, 6], 1), job([5, 6], 1), job([BAD_TOKEN], 1, allowed_token_ids=(8,), logprobs=None)]
    assert faults(engine, jobs) == [(3, NOT_FINITE), None, (1, NOT_FINITE)]


def test_penalties_biases_and_masks_change_what_the_reference_changes(sampler):
    rng, size, lengths = np.random.default_rng(0), 2501, [0, 1, 2100, 0, 40]
    ids = np.concatenate([rng.permutation(size)[:length] for length in lengths]).astype(np.int32)
    lists = TokenLists(np.cumsum([0, *lengths], dtype=np.int32), ids)
    penalties, biases = np.array([3, 1.3, 0.6, 1, 2], np.float32), rng.normal(size=len(ids)).astype(np.float32)
    masked, bitmask = np.array([4, 0, 2], np.int32), rng.integers(-(2**31), 2**31, (3, 81), np.int32)
    expected = awkward_logits(len(lengths), size)
    ours = expected.to(DEVICE, copy=True)
    for each, logits in ((sampler, ours), (reference, expected)):
        each.penalize_repetition(logits, lists, penalties)
        each.add_biases(logits, lists, biases)
        each.apply_bitmask(logits, masked, bitmask)
    torch.testing.assert_close(ours.cpu(), expected)
