"""Runs inside a worker's process, and lets a test slow, hang or kill its steps."""

import os
import time

from engine.runner import ModelRunner

FATAL_PROMPT = [330, 329, 328]


def install(folder):
    """Steps are slow while the folder has a file `brake`, and hang while it has `jam-PID`."""
    step, brake, jam = ModelRunner.__call__, folder / "brake", folder / f"jam-{os.getpid()}"

    def faulty(runner, chunks):
        if brake.exists():
            time.sleep(0.05)
        while jam.exists():
            time.sleep(0.01)
        if any(chunk.sequence.job.prompt == FATAL_PROMPT for chunk in chunks):
            os._exit(1)
        return step(runner, chunks)

    ModelRunner.__call__ = faulty
