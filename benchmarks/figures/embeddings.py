"""Compares embeddings and rerank with sentence-transformers on the same cores: `make bench-embeddings`.

The texts are the paragraphs of the Python language reference. Baton is asked through HTTP, and sentence-transformers
runs in this process, at the batch size that is fastest for it. ARGS may name other embedding models.
"""

import base64
import random
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pydoc_data.topics import topics
from typing import Any

import httpx
import numpy as np
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer

from baton.benchmarks.figures.server import baton_serve
from baton.engine.platform.host import usable_cpus

EMBEDDERS = ("sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2")
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
NUM_TEXTS, TEXTS_PER_REQUEST, CLIENTS, ROUNDS = 512, 32, 4, 3
BATCH_SIZES = (4, 8, 32)
QUERIES = ("How do I catch an exception?", "What is a slice?", "order of operators", "How are names resolved?")


def mixed_texts() -> list[str]:
    paragraphs = {" ".join(each.split()) for text in topics.values() for each in text.split("\n\n")}
    return random.Random(0).sample(sorted(each for each in paragraphs if len(each.split()) > 2), NUM_TEXTS)


def embed(http: httpx.Client, texts: list[str]) -> np.ndarray:
    def ask(start: int) -> list[np.ndarray]:
        part = texts[start : start + TEXTS_PER_REQUEST]
        body = {"input": part, "encoding_format": "base64", "truncate_prompt_tokens": -1}
        data = http.post("/v1/embeddings", json=body).raise_for_status().json()["data"]
        return [np.frombuffer(base64.b64decode(each["embedding"]), np.float32) for each in data]

    with ThreadPoolExecutor(CLIENTS) as threads:
        return np.concatenate(list(threads.map(ask, range(0, len(texts), TEXTS_PER_REQUEST))))


def texts_per_second(work: Callable[[], Any]) -> float:
    time.sleep(0.3)  # The other side's threads stop spinning.
    began = time.perf_counter()
    work()
    return NUM_TEXTS / (time.perf_counter() - began)


def lowest_cosine(given: np.ndarray, expected: np.ndarray) -> float:
    return float(torch.cosine_similarity(torch.tensor(given).double(), torch.tensor(expected).double()).min())


def compare_embeddings(model: str, texts: list[str]) -> None:
    peer = SentenceTransformer(model, device="cpu")
    expected = peer.encode(texts)
    lengths = sorted(map(len, peer.tokenizer(texts, truncation=True, max_length=peer.max_seq_length)["input_ids"]))
    print(f"{model}: {lengths[0]} to {lengths[-1]} tokens, {statistics.fmean(lengths):.0f} on average")
    peers = {}
    for dtype in ("float32", "bfloat16"):
        encode = SentenceTransformer(model, device="cpu", model_kwargs={"dtype": dtype}).encode
        peers[dtype] = max((partial(encode, texts, batch_size=size) for size in BATCH_SIZES), key=texts_per_second)
    for name, flags in (("by default", ()), ("--dtype bfloat16", ("--dtype", "bfloat16"))):
        with baton_serve(model, *flags) as server, httpx.Client(base_url=server.url, timeout=300) as http:
            ours = partial(embed, http, texts)
            cosine = lowest_cosine(ours(), expected)
            rounds = np.array([[texts_per_second(each) for each in (ours, *peers.values())] for _ in range(ROUNDS)])
        print(f"  Baton {name}: {np.median(rounds[:, 0]):.0f} texts/s, lowest cosine {cosine:.6f}")
        for column, (dtype, work) in enumerate(peers.items(), 1):
            ratio, speed = np.median(rounds[:, 0] / rounds[:, column]), np.median(rounds[:, column])
            print(
                f"    {ratio:.2f}x sentence-transformers in {dtype} ({speed:.0f} texts/s, {work.keywords})", flush=True
            )


def compare_rerank(documents: list[str]) -> None:
    peer, same, error = CrossEncoder(RERANKER, device="cpu"), 0, 0.0
    with baton_serve(RERANKER) as server:
        for query in QUERIES:
            body = {"query": query, "documents": documents, "truncate_prompt_tokens": -1}
            ours = httpx.post(f"{server.url}/v1/rerank", json=body, timeout=300).raise_for_status().json()["results"]
            theirs = peer.rank(query, documents)
            same += [each["index"] for each in ours] == [each["corpus_id"] for each in theirs]
            error = max(error, *(abs(a["relevance_score"] - b["score"]) for a, b in zip(ours, theirs, strict=True)))
    print(f"{RERANKER}: the same order of {len(documents)} documents for {same} of {len(QUERIES)} queries")
    print(f"  Scores differ by at most {error:.1e}.")


def main(*models: str) -> None:
    torch.set_num_threads(len(usable_cpus()))
    texts = mixed_texts()
    for model in models or EMBEDDERS:
        compare_embeddings(model, texts)
    compare_rerank(texts[:100])


if __name__ == "__main__":
    main(*sys.argv[1:])
