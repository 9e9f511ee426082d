"""Runs inside a worker's process, and lets a test slow, hang or kill its steps, and hold its tasks."""

import os
import time

from baton.engine.executor.model_runner import ModelRunner
from baton.protocol.media import EncodeItem
from baton.worker.task_runner import TaskRunner

FATAL_PROMPT = [330, 329, 328]


def install(folder):
    """Steps are slow while the folder has a file `brake`, and hang while it has `jam-PID`."""
    step, brake, jam = ModelRunner.__call__, folder / "brake", folder / f"jam-{os.getpid()}"

    def faulty(runner, chunks, **options):
        if brake.exists():
            time.sleep(0.05)
        while jam.exists():
            time.sleep(0.01)
        if any(chunk.sequence.job.prompt == FATAL_PROMPT for chunk in chunks):
            os._exit(1)
        return step(runner, chunks, **options)

    ModelRunner.__call__ = faulty
    _hold_tasks(folder / "hold", jam)


def _hold_tasks(hold, jam):
    """While the file `hold` exists, a media task gets no further than half way, but still reports its progress."""
    build = TaskRunner.__init__

    def built(tasks, perform, *rest):
        def performed(work, report):
            def reported(fraction):
                report(fraction)
                while fraction >= 0.5 and hold.exists():
                    time.sleep(0.05)
                    report(fraction)

            while jam.exists():
                time.sleep(0.01)
            if isinstance(work, EncodeItem):
                reported(0.5)
            return perform(work, reported)

        build(tasks, performed, *rest)

    TaskRunner.__init__ = built
