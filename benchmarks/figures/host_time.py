"""The CPU overhead of a decode step at batch 256, in a real worker and router over a null device.

`make bench-host` runs it. A GPU hides this overhead as long as its own step takes longer.
"""

import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import httpx
import psutil
import torch

from baton.benchmarks.figures.full_batch import measure_full_batch, random_prompts
from baton.benchmarks.figures.random_checkpoint import LLAMA_8B, write_checkpoint
from baton.engine.platform.host import usable_cpus
from baton.runtime.descriptors import allow_many_files

BATCH, CONTEXT, RUNS = 256, 1000, 5
WINDOW = range(100, 250)
STEP_SECONDS = 0.02
"""The time that an H100 takes for such a step at 80% of its memory bandwidth."""
SIZES = LLAMA_8B | {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 1, "num_key_value_heads": 1}
"""The vocabulary and the layers are those of the 8B model. The width is tiny, since it adds no CPU overhead."""
SAMPLING: dict[str, dict[str, Any]] = {
    "greedy": {"temperature": 0},
    "top-p and a repetition penalty": {"top_p": 0.9, "repetition_penalty": 1.1},
}


@contextmanager
def _running(command: list[str], pattern: str) -> Iterator[tuple[psutil.Process, str]]:
    """Starts a process and waits until its log matches the pattern. Yields the process and the pattern's group."""
    with subprocess.Popen([sys.executable, "-m", *command], stderr=subprocess.PIPE, text=True) as process:
        try:
            assert process.stderr
            match = next(filter(None, (re.search(pattern, line) for line in process.stderr)), None)
            if match is None:
                raise SystemExit(f"this did not start: python -m {' '.join(command)}")
            yield psutil.Process(process.pid), match[1]
        finally:
            process.kill()


def main() -> None:
    allow_many_files()
    with tempfile.TemporaryDirectory() as folder:
        model = write_checkpoint(Path(folder, "model"), SIZES, torch.bfloat16, torch.device("cpu"))
        state = ["--state-dir", f"{folder}/state"]
        command = ["baton.benchmarks.figures.null_device", str(STEP_SECONDS), "worker", "decode", str(model), *state]
        command += ["--kernels", "gpu", "--device", "cpu", "--kv-cache-tokens", "330000", "--mixed-step-ms", "1000"]
        command += ["--max-num-seqs", str(BATCH), "--max-num-batched-tokens", "8192"]
        with (
            _running(command, r"is (ready)") as (worker, _),
            _running(["baton", "router", "--port", "0", *state], r"listening at (\S+)") as (router, url),
        ):

            def cpu_seconds() -> list[float]:
                return [sum(each.cpu_times()[:2]) for each in (worker, router)]

            _wait_until_healthy(url)
            own, *others = usable_cpus()  # on a GPU's host, the worker need not share a core
            for process, cpus in ((worker, [own]), (router, others), (psutil.Process(), others)):
                for thread in process.threads():
                    os.sched_setaffinity(thread.id, cpus)
            for name, fields in SAMPLING.items():
                runs = []
                for _ in range(RUNS):
                    prompts = random_prompts(BATCH, CONTEXT - (WINDOW.start + WINDOW.stop) // 2, SIZES["vocab_size"])
                    runs.append(measure_full_batch(url, prompts, fields | {"max_tokens": 400}, WINDOW, cpu_seconds))
                in_worker, in_router = ([1000 * run[n] for run in runs] for n in (0, 1))
                print(
                    f"Batch {BATCH} at {CONTEXT:,} tokens, {name}: {statistics.median(in_worker):.1f} ms of the "
                    f"worker's CPU for a step ({min(in_worker):.1f} to {max(in_worker):.1f}), and "
                    f"{statistics.median(in_router):.1f} ms of the router's",
                    flush=True,
                )


def _wait_until_healthy(url: str) -> None:
    for _ in range(600):
        if httpx.get(f"{url}/health", timeout=60).is_success:
            return
        time.sleep(0.1)
    raise SystemExit("the router did not find the worker")


if __name__ == "__main__":
    main()
