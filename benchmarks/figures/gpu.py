"""Decode and prefill speed of an 8B Llama shape, against the card's own limits and `transformers`.

`make gpu-check` runs it. The weights are random and the tokenizer is made on the spot, so it needs no network.
"""

import logging
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.table import Table
from safetensors.torch import save_file
from tokenizers import Tokenizer, models
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from engine.device import marker
from engine.engine import Engine
from engine.host import CoreShare
from engine.loading import Place, load_engine
from engine.sequence import Sequence
from engine.settings import EngineSettings
from engine.weights import Cut, Weights
from protocol.jobs import Job, Sampling
from protocol.startup import StartupError

LLAMA_8B = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
}
DECODE_TARGET, PREFILL_TARGET = 0.75, 0.60


class RandomWeights(Weights):
    """Made on the device, because writing 16 GB to disk and reading it back would take longer than the rest."""

    def __init__(self, folder: Path, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(folder)
        self._device, self._dtype = device, dtype

    def matrix(self, name: str, *shape: int, cut: Cut | None = None) -> torch.Tensor:
        noise = torch.randn(shape, device=self._device, dtype=self._dtype).mul_(0.02)
        return noise + 1 if len(shape) == 1 else noise


class Bench:
    def __init__(self, folder: Path, device: torch.device, sizes: dict[str, int], prompt: int, answer: int) -> None:
        """`prompt` and `answer` are the tokens that prefill and decode are timed on."""
        self._folder, self._device, self._prompt, self._answer = folder, device, prompt, answer
        self._dtype = torch.bfloat16 if device.type == "cuda" else torch.float16
        self._config: Any = AutoConfig.for_model("llama", **sizes)
        self._config.save_pretrained(folder)
        tokenizer = Tokenizer(models.WordLevel({"word": 0}, unk_token="word"))
        PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
        save_file({"placeholder": torch.zeros(1)}, folder / "model.safetensors")
        hidden, layers = sizes["hidden_size"], sizes["num_hidden_layers"]
        kv_width = hidden * sizes["num_key_value_heads"] // sizes["num_attention_heads"]
        in_layers = layers * hidden * (2 * hidden + 2 * kv_width + 3 * sizes["intermediate_size"])
        self._bytes_per_token = (in_layers + sizes["vocab_size"] * hidden) * self._dtype.itemsize
        self._flops_per_token = 2 * in_layers + 2 * layers * hidden * prompt  # causal attention is half the square

    def _seconds(self, work: Callable[[], object], runs: int = 5) -> float:
        """The median, after one run that warms up."""
        times = []
        for _ in range(runs + 1):
            marker(self._device)()
            start = time.perf_counter()
            work()
            marker(self._device)()
            times.append(time.perf_counter() - start)
        return statistics.median(times[1:])

    def limits(self) -> tuple[float, float, str]:
        """The tokens per second that the card's bandwidth allows for decode, and its matrix rate for prefill."""
        options: dict[str, Any] = {"device": self._device, "dtype": self._dtype}
        source, side = torch.randn(self._bytes_per_token // 16, **options), 2 * self._config.hidden_size
        target, square = torch.empty_like(source), torch.randn(side, side, **options)
        bandwidth = 20 * 2 * source.nbytes / self._seconds(lambda: [target.copy_(source) for _ in range(20)])
        rate = 20 * 2 * side**3 / self._seconds(lambda: [(square @ square).shape for _ in range(20)])
        measured = f"{bandwidth / 1e9:.0f} GB/s copying (read and written), {rate / 1e12:.1f} TFLOP/s"
        return bandwidth / self._bytes_per_token, rate / self._flops_per_token, measured

    def _speeds(self, generate: Callable[[list[int], int], object]) -> tuple[float, float]:
        """Decode and prefill, in tokens per second, on prompts that no cache has seen."""

        def seconds(length: int, count: int) -> float:
            return self._seconds(lambda: generate(random.choices(range(self._config.vocab_size), k=length), count), 3)

        decoding = seconds(self._answer, self._answer + 1) - seconds(self._answer, 1)
        return self._answer / decoding, self._prompt / seconds(self._prompt, 1)

    def baton(self, backend: Any) -> tuple[float, float]:
        kind: Any = self._device.type
        dtype: Any = str(self._dtype).removeprefix("torch.")
        settings = EngineSettings(
            device=kind, dtype=dtype, kernels="gpu", attention_backend=backend, kv_cache_tokens=8192, max_num_seqs=8
        )
        weights = RandomWeights(self._folder, self._device, self._dtype)
        engine = load_engine(self._folder, settings, Place(CoreShare.alone(1), self._device), weights)
        return self._speeds(lambda prompt, count: _generate(engine, prompt, count))

    def transformers(self) -> tuple[float, float]:
        with self._device:
            model: Any = AutoModelForCausalLM.from_config(self._config, dtype=self._dtype).eval()

        def generate(prompt: list[int], count: int) -> None:
            ids = torch.tensor([prompt], device=self._device)
            options = {"min_new_tokens": count, "max_new_tokens": count, "do_sample": True, "top_k": 40}
            model.generate(ids, attention_mask=torch.ones_like(ids), pad_token_id=0, **options)

        return self._speeds(generate)


def _generate(engine: Engine, prompt: list[int], count: int) -> None:
    """The worker's loop, scheduling and sampling included."""
    scheduler, pipeline = engine.scheduler, engine.pipeline
    sequence = Sequence(Job("", prompt, Sampling(0, count, top_k=40)), engine.fingerprint)
    scheduler.enqueue(sequence)
    while (chunks := scheduler.schedule(len(prompt))) or pipeline.busy:
        if step := pipeline.advance(chunks):
            scheduler.commit(step.chunks, step.samples)
    scheduler.remove(sequence)


def report(bench: Bench, title: str, backends: list[str]) -> Table:
    decode_limit, prefill_limit, measured = bench.limits()
    table = Table("", "One stream, tokens/s", "Prefill, tokens/s", title=title, caption=measured)
    table.add_row("The limit", f"{decode_limit:.1f}", f"{prefill_limit:.0f}")
    baseline = bench.transformers()
    table.add_row("transformers", f"{baseline[0]:.1f}", f"{baseline[1]:.0f}")
    for backend in backends:
        try:
            speeds = bench.baton(backend)
        except StartupError as error:
            table.add_row(backend, f"skipped: {error}")
            continue
        rows = zip(speeds, (decode_limit, prefill_limit), (DECODE_TARGET, PREFILL_TARGET), baseline, strict=True)
        cells = [
            f"{speed:.1f}: {speed / limit:.0%} of the limit ({'meets' if speed / limit >= target else 'MISSES'} "
            f"{target:.0%}), {speed / theirs:.2f}x transformers"
            for speed, limit, target, theirs in rows
        ]
        table.add_row(backend, *cells)
    return table


def main() -> None:
    logging.basicConfig(level="INFO", format="%(asctime)s %(message)s")
    device = torch.device("cuda", 0)
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(Path(folder), device, LLAMA_8B, prompt=4096, answer=128)
        title = f"An 8B Llama shape on {torch.cuda.get_device_name(device)}"
        Console(width=160, markup=False).print(report(bench, title, ["flashinfer", "triton"]))


if __name__ == "__main__":
    main()
