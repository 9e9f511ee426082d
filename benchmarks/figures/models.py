"""What the `transformers` back end and LoRA adapters cost against the native model, in one run: `make bench-models`."""

import random
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import torch
from peft import LoraConfig, get_peft_model
from rich.console import Console
from rich.table import Table
from transformers import AutoModelForCausalLM

from baton.benchmarks.figures.server import baton_serve

ROUNDS, ADAPTERS, RANK = 5, 4, 16
Target = tuple[str, list[str]]
"""A server's URL, and the model names that its users take in turn."""


def save_adapters(model: str, folder: Path) -> str:
    """Saves random LoRA adapters for every projection, and returns them in the form that `--lora-modules` takes."""
    config = LoraConfig(r=RANK, target_modules="all-linear", init_lora_weights=False)
    for number in range(ADAPTERS):
        torch.manual_seed(number)
        get_peft_model(AutoModelForCausalLM.from_pretrained(model), config).save_pretrained(str(folder / str(number)))
    return ",".join(f"{number}={folder / str(number)}" for number in range(ADAPTERS))


def speed(target: Target, users: int, tokens_in: int, tokens_out: int) -> float:
    """Returns the requests per second when each user sends one request with a fresh prompt."""
    url, names = target

    def one(user: int) -> None:
        body = {"model": names[user % len(names)], "prompt": random.choices(range(1000, 9000), k=tokens_in)}
        options = {"max_tokens": tokens_out, "top_k": 40, "ignore_eos": True}
        httpx.post(f"{url}/v1/completions", json=body | options, timeout=None).raise_for_status()

    with ThreadPoolExecutor(users) as pool:
        start = time.perf_counter()
        list(pool.map(one, range(users)))
        return users / (time.perf_counter() - start)


def main(model: str) -> None:
    table = Table("Against the native decoder", "Users", "In", "Out", "Its speed", "Range", title=model)
    plain = "--num-speculative-tokens", "0", "--served-model-name", "base"
    with (
        tempfile.TemporaryDirectory() as folder,
        baton_serve(model, *plain, "--lora-modules", save_adapters(model, Path(folder))) as native,
        baton_serve(model, *plain, "--model-impl", "transformers") as on_transformers,
    ):
        variants: dict[str, tuple[Target, list[tuple[int, int, int]]]] = {
            "transformers code": ((on_transformers.url, ["base"]), [(1, 128, 64), (16, 32, 32), (1, 1024, 1)]),
            f"{ADAPTERS} adapters": ((native.url, list(map(str, range(ADAPTERS)))), [(4, 32, 64), (16, 32, 32)]),
        }
        for name, (variant, workloads) in variants.items():
            for workload in workloads:
                ratios = [speed(variant, *workload) / speed((native.url, ["base"]), *workload) for _ in range(ROUNDS)]
                spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
                table.add_row(name, *map(str, workload), f"{statistics.median(ratios):.2f}", spread)
    Console(width=120).print(table)


if __name__ == "__main__":
    main(sys.argv[1])
