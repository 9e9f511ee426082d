"""Embedding models and cross-encoders on the GPU back end, against the reference."""

import pytest
from numpy.testing import assert_allclose

from tests.gpu.conftest import HEAD_SIZE
from tests.gpu.models import on_device
from tests.support.engines import load, random_tokens
from tests.support.pooling_models import pool, save_encoder, save_reranker

SIZES = {"hidden_size": 2 * HEAD_SIZE, "num_attention_heads": 2, "initializer_range": 0.05}
CASES = {
    "bert": (save_encoder, {}),
    "cross-encoder": (save_reranker, {}),
    "qwen3": (save_encoder, {"family": "qwen3", "num_key_value_heads": 1, "head_dim": HEAD_SIZE}),
    "distilbert": (save_encoder, {"family": "distilbert", "hidden_dim": 88}),
}


@pytest.mark.parametrize("case", CASES)
def test_texts_of_mixed_lengths_give_the_references_results(tmp_path, case):
    save, options = CASES[case]
    folder, prompts = save(tmp_path, **SIZES | options), [random_tokens(length, length) for length in (1, 7, 45)]
    expected = pool(load(folder, kernels="reference"), prompts, second_segment=4)
    given = pool(on_device(folder, "flashinfer", dtype="float16"), prompts, second_segment=4)
    assert_allclose(given, expected, atol=0.02)
