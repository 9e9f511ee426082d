"""What `--quantization` costs in perplexity, on the Python language reference: `make bench-perplexity`."""

import math
import statistics
import sys
from pydoc_data.topics import topics

import httpx

from baton.benchmarks.figures.server import baton_serve

PASSAGES, CHARACTERS = 16, 2000


def perplexity(url: str, passages: int = PASSAGES) -> tuple[float, int]:
    """Returns the perplexity, and the number of tokens that it was measured over."""
    texts = [" ".join(text.split())[:CHARACTERS] for text in topics.values() if len(text) > 2 * CHARACTERS]
    body = {"prompt": list(dict.fromkeys(texts))[:passages], "max_tokens": 0, "echo": True, "logprobs": 0}
    choices = httpx.post(f"{url}/v1/completions", json=body, timeout=None).raise_for_status().json()["choices"]
    logprobs = [logprob for choice in choices for logprob in choice["logprobs"]["token_logprobs"][1:]]
    return math.exp(-statistics.fmean(logprobs)), len(logprobs)


def main(model: str) -> None:
    with baton_serve(model) as server:
        original, tokens = perplexity(server.url)
    print(f"Perplexity over {tokens} tokens: {original:.3f} as stored")
    for quantization in ("int8", "int4"):
        with baton_serve(model, "--quantization", quantization) as server:
            quantized, _ = perplexity(server.url)
        print(f"{quantization}: {quantized:.3f} ({quantized / original - 1:+.2%})", flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
