"""Embeddings, rerank and score, through one router that also serves a chat model."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests.batches.client import finish, line, submit
from tests.pooling.oracle import embedder, reranker, save_embedder
from tests.support.cluster import MODEL, Cluster
from tests.support.pooling_models import MAX_LENGTH, TEXTS, WIDTH, save_reranker
from tests.support.processes import wait_for

LONG = "the quick brown fox " * 40


@pytest.fixture(scope="module")
def served(tmp_path_factory, tiny_model):
    folder = tmp_path_factory.mktemp("pooling")
    models = {
        "embedder": save_embedder(folder / "embedder", prompts={"query": "ask: "}),
        "reranker": save_reranker(folder / "reranker"),
    }
    with Cluster(folder, tiny_model) as cluster:
        workers = [cluster.add_worker("prefill", path, False, served_model_name=name) for name, path in models.items()]
        cluster.with_workers("decode")
        for worker in workers:
            cluster.wait_for_worker(worker)
        cluster.embedder, cluster.reranker = embedder(models["embedder"]), reranker(models["reranker"])
        yield cluster.wait_until_healthy()


def post(cluster, route, status=200, **fields):
    reply = cluster.http.post(f"/v1/{route}", json=fields)
    assert reply.status_code == status, reply.text
    return reply.json() if status == 200 else reply.json()["error"]


def embed(cluster, given, **fields):
    return np.array([each["embedding"] for each in post(cluster, "embeddings", input=given, **fields)["data"]])


def close(given, expected):
    assert_allclose(given, expected, atol=5e-5, rtol=1e-4)


def test_texts_and_ids_give_the_same_embeddings_in_both_encodings(served):
    ids = served.embedder.tokenizer(TEXTS)["input_ids"]
    close(floats := embed(served, TEXTS), served.embedder.encode(TEXTS))
    reply = served.client.embeddings.create(model="embedder", input=ids)  # OpenAI's client asks for base64.
    assert [each.embedding for each in reply.data] == floats.tolist()
    assert (reply.model, reply.usage.prompt_tokens) == ("embedder", sum(map(len, ids)))
    assert embed(served, [[5], ids[0]])[0].tolist() == embed(served, [5])[0].tolist()  # One token is no decode step.
    assert embed(served, TEXTS[1]).tolist() == embed(served, ids[1]).tolist() == [floats[1].tolist()]


def test_dimensions_prompts_and_normalization(served):
    close(embed(served, TEXTS, dimensions=9), served.embedder.encode(TEXTS, truncate_dim=9, normalize_embeddings=True))
    close(embed(served, TEXTS, prompt_name="query"), served.embedder.encode_query(TEXTS))
    raw = embed(served, TEXTS, normalize=False)
    lengths = np.linalg.norm(raw, axis=1, keepdims=True)
    assert lengths.min() > 2
    close(raw / lengths, embed(served, TEXTS))


def test_a_long_text_is_refused_unless_it_may_be_cut(served):
    error = post(served, "embeddings", 400, input=["fox", LONG])
    assert (error["code"], error["param"]) == ("context_length_exceeded", "input[1]")
    close(embed(served, LONG, truncate_prompt_tokens=-1), served.embedder.encode([LONG]))
    ids = served.embedder.tokenizer(LONG + "dog")["input_ids"]
    left = embed(served, LONG + "dog", truncate_prompt_tokens=10, truncation_side="left")
    assert left.tolist() == embed(served, [0, *ids[-9:]]).tolist()


@pytest.mark.parametrize(
    ("route", "fields", "words"),
    [
        ("embeddings", {"input": []}, "input"),
        ("embeddings", {"input": ["fox"] * 2049}, "2048"),
        ("embeddings", {"input": [[]]}, "has no tokens"),
        ("embeddings", {"input": [5, 100_000]}, "another tokenizer"),
        ("embeddings", {"input": [-1]}, "another tokenizer"),
        ("embeddings", {"input": "fox", "dimensions": WIDTH + 1}, f"at most {WIDTH}"),
        ("embeddings", {"input": "fox", "prompt_name": "other"}, "query"),
        ("embeddings", {"input": "fox", "truncate_prompt_tokens": MAX_LENGTH + 1}, f"to {MAX_LENGTH}"),
        ("embeddings", {"input": "fox", "model": MODEL}, "generates text"),
        ("embeddings", {"input": "fox", "model": "reranker"}, "is a reranker"),
        ("completions", {"prompt": "fox", "model": "embedder"}, "is an embedding model"),
        ("rerank", {"query": "fox", "documents": [LONG]}, "maximum context length"),
        ("rerank", {"query": "fox", "documents": [{"image": "x"}]}, "documents"),
        ("score", {"text_1": ["a", "b"], "text_2": ["a", "b", "c"]}, "as many as text_2"),
    ],
)
def test_a_bad_request_names_its_cause(served, route, fields, words):
    assert words in post(served, route, 400, **fields)["message"]


def test_rerank_orders_documents_by_the_cross_encoders_scores(served):
    expected = served.reranker.predict([("the fox", text) for text in TEXTS])
    results = post(served, "rerank", query="the fox", documents=TEXTS, top_n=4)["results"]
    best = np.argsort(-expected)[:4].tolist()
    assert [each["index"] for each in results] == best
    assert [each["document"]["text"] for each in results] == [TEXTS[index] for index in best]
    close([each["relevance_score"] for each in results], expected[best])
    cohere = served.http.post("/v2/rerank", json={"query": "the fox", "documents": [{"text": t} for t in TEXTS]})
    assert cohere.json()["results"][:4] == results


def test_a_long_pair_is_cut_as_sentence_transformers_cuts_it(served):
    pairs = [("fox", LONG), (LONG, "dog"), (LONG, LONG + "dog"), (LONG + "dog", LONG), ("z" * 40, LONG)]
    first, second = map(list, zip(*pairs, strict=True))
    scores = post(served, "score", text_1=first, text_2=second, truncate_prompt_tokens=-1)["data"]
    close([each["score"] for each in scores], served.reranker.predict(pairs))


def test_an_embedding_model_scores_by_cosine_similarity(served):
    scores = post(served, "score", model="embedder", text_1="the fox", text_2=TEXTS)["data"]
    close([each["score"] for each in scores], served.embedder.encode(TEXTS) @ served.embedder.encode_query("the fox"))


def test_models_say_their_task_and_a_chat_needs_no_name(served):
    cards = {each["id"]: each.get("task") for each in served.http.get("/v1/models").json()["data"]}
    assert cards == {"embedder": "embed", "reranker": "score", MODEL: None}
    assert post(served, "completions", prompt="fox", max_tokens=1)["model"] == MODEL
    assert served.as_admin("/health_generate").is_success


def test_a_batch_of_embeddings(served):
    lines = [line(n, {"model": "embedder", "input": text}, "/v1/embeddings") for n, text in enumerate([*TEXTS, LONG])]
    _, output, errors = finish(served.client, submit(served.client, lines, "/v1/embeddings"))
    assert [each["response"]["body"]["data"][0]["embedding"] for each in output] == embed(served, TEXTS).tolist()
    assert [each["custom_id"] for each in errors] == [str(len(TEXTS))]


def test_a_killed_worker_costs_no_request(new_cluster, tmp_path):
    new_cluster.model = save_embedder(tmp_path / "embedder")
    cluster, texts = new_cluster.with_workers("prefill", "prefill"), [f"{n} {TEXTS[3]}" for n in range(300)]
    expected = embed(cluster, texts)
    wait_for(lambda: cluster.http.get("/load").json()["kv_usage"] == 0, "the pool to look idle")
    (tmp_path / "brake").touch()
    with ThreadPoolExecutor() as threads:
        reply = threads.submit(embed, cluster, texts)
        wait_for(lambda: (now := cluster.figures(cluster.workers[0]))["waiting"] + now["running"], "jobs to arrive")
        cluster.workers[0].kill()
        (tmp_path / "brake").unlink()
        assert np.array_equal(reply.result(), expected)
    assert cluster.metric("baton_recoveries_total") > 0
