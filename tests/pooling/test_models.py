"""Embedding models give what sentence-transformers gives."""

import json

import numpy as np
import pytest
from numpy.testing import assert_allclose

from baton.engine.models.registry import read_architecture
from baton.engine.settings import EngineSettings
from baton.runtime.startup import StartupError
from tests.pooling.oracle import embedder, save_embedder
from tests.support.engines import load
from tests.support.pooling_models import TEXTS, pool, save_reranker

pytestmark = pytest.mark.models

DECODER = {"num_key_value_heads": 2, "head_dim": 16}
CASES = {
    "bert": {},
    "bert, every pooling": {"mode": ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")},
    "bert, dense": {"mode": "cls", "dense": True, "normalize": False},
    "xlm-roberta": {"family": "xlm-roberta", "mode": "cls"},
    "qwen3": {"family": "qwen3", "mode": "lasttoken", **DECODER},
    "mistral, mean": {"family": "mistral", **DECODER},
    "mpnet": {"family": "mpnet", "pad_token_id": 1},
    "modernbert": {"family": "modernbert", "local_attention": 16, "bos_token_id": 0, "eos_token_id": 1},
    "bert, relu": {"hidden_act": "relu"},
}
NOT_NATIVE = ("mpnet", "modernbert", "bert, relu")


def ids_of(oracle):
    return oracle.tokenizer(TEXTS)["input_ids"]


@pytest.mark.parametrize("case", CASES)
def test_an_embedding_is_that_of_sentence_transformers_in_any_batch(tmp_path, case):
    folder = save_embedder(tmp_path, **CASES[case])
    oracle, engine = embedder(folder), load(folder)
    assert read_architecture(folder, EngineSettings()).is_native == (case not in NOT_NATIVE)
    activates = engine.text.pooling.activates
    together = pool(engine, ids_of(oracle), activates=activates)
    assert_allclose(together, oracle.encode(TEXTS, batch_size=1), atol=5e-5, rtol=1e-4)
    alone = np.concatenate([pool(engine, [ids], activates=activates) for ids in ids_of(oracle)])
    assert np.array_equal(alone, together)


def test_a_decoder_embeds_a_text_in_chunks_and_from_its_prefix_cache(tmp_path):
    folder = save_embedder(tmp_path, **CASES["qwen3"])
    prompts = ids_of(embedder(folder))
    whole, engine = pool(load(folder), prompts), load(folder)
    for _ in range(2):
        assert np.array_equal(pool(engine, prompts, prefill_tokens=7), whole)


def test_bfloat16_arithmetic_stays_close(tmp_path):
    folder = save_embedder(tmp_path)
    oracle = embedder(folder)
    results = pool(load(folder, dtype="bfloat16", arithmetic="auto"), ids_of(oracle), activates=True)
    assert (results * oracle.encode(TEXTS)).sum(1).min() > 0.999


def rewrite(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_what_cannot_be_followed_is_refused_by_name(tmp_path):
    folder = save_embedder(tmp_path / "embedder")
    for settings, message in [
        ({"runner": "generate"}, "generates no text"),
        ({"max_num_batched_tokens": 64, "max_model_len": 100}, "takes a text in one step"),
    ]:
        with pytest.raises(StartupError, match=message):
            load(folder, **settings)
    rewrite(folder / "1_Pooling/config.json", pooling_mode="median")
    with pytest.raises(StartupError, match=r"1_Pooling.*median"):
        load(folder)
    modules = json.loads((folder / "modules.json").read_text())
    for change, message in [({"type": "models.LSTM"}, "LSTM"), ({"path": "../other"}, "outside the model's own")]:
        (folder / "modules.json").write_text(json.dumps([*modules[:2], modules[2] | change]))
        with pytest.raises(StartupError, match=message):
            load(folder)
    rewrite(save_reranker(tmp_path / "classifier") / "config.json", id2label={"0": "no", "1": "yes"})
    with pytest.raises(StartupError, match="classifier with 2 labels"):
        load(tmp_path / "classifier")
