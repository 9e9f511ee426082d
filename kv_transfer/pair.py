"""A two-rank `torch.distributed` group, from one KV sender to one receiver.

Its calls block, and with a dead peer they would block forever. So they run in order on a thread of the group's own,
while the event loop watches the deadline and aborts the group when it passes.
"""

import asyncio
import threading
import time
from collections.abc import Callable
from contextlib import nullcontext, suppress
from datetime import timedelta
from functools import cache
from queue import SimpleQueue
from typing import Any

import torch

from baton.kv_transfer.groups import new_group
from baton.runtime.startup import first_line

FORM_SECONDS = 30.0
MOVE_SECONDS = 10.0
SENDER, RECEIVER = 0, 1
_POLL_SECONDS = 1e-4


@cache
def _idle_stream(device: torch.device) -> torch.cuda.Stream:
    """Returns a CUDA stream with no work. A transfer waits for the current stream, which must not be the model's."""
    return torch.cuda.Stream(device)


class PairGroup:
    """Forms the group in the background, and then sends or receives payloads. Callbacks run on the event loop.

    `broken` is called at most once, and no callback is called after it or after `close`.
    """

    def __init__(
        self,
        find_store: Callable[[], Any],
        rank: int,
        device: torch.device,
        host: str,
        formed: Callable[[], None],
        broken: Callable[[str], None],
    ) -> None:
        self._device = device
        self._broken = broken
        self._loop = asyncio.get_running_loop()
        self._tasks: SimpleQueue[tuple[Callable[[], Any], Callable[[Any], None]] | None] = SimpleQueue()
        self._unfinished = 0
        self._deadline: asyncio.TimerHandle | None = None
        self._group: Any = None
        self._polling = threading.Lock()
        self.closed = False

        def form() -> None:
            self._group = new_group(find_store(), rank, 2, device, host, FORM_SECONDS, abortable=True)
            self._move(torch.zeros(1, dtype=torch.uint8, device=device))  # NCCL connects only now

        self._submit(form, lambda _: formed(), FORM_SECONDS)
        threading.Thread(target=self._work, name="kv group", daemon=True).start()

    def send(self, payload: torch.Tensor, sent: Callable[[], None]) -> None:
        self._submit(lambda: self._move(payload), lambda _: sent(), MOVE_SECONDS)

    def receive(self, size: int, arrived: Callable[[torch.Tensor], None]) -> None:
        """Receives a payload into a buffer of its own, never straight into the KV cache.

        A sender that dies leaves the buffer half written, and the ticket may end during the transfer.
        """
        self._submit(
            lambda: self._move(torch.empty(size, dtype=torch.uint8, device=self._device)), arrived, MOVE_SECONDS
        )

    def _move(self, tensor: torch.Tensor) -> torch.Tensor:
        group = self._group
        work = group.send([tensor], RECEIVER, 0) if group.rank() == SENDER else group.recv([tensor], SENDER, 0)
        if tensor.is_cpu:  # Gloo cannot be aborted, so only a timeout frees this thread
            work.wait(timedelta(seconds=MOVE_SECONDS))
            return tensor
        while not self._is_done(work):  # `wait` would hold up a stream that other groups share
            time.sleep(_POLL_SECONDS)
        work.wait()  # raises what NCCL reported
        return tensor

    def _is_done(self, work: Any) -> bool:
        """Polls a transfer, but never during an abort: `is_completed` would wait for that while it holds the GIL."""
        with self._polling:
            if self.closed:
                raise RuntimeError("the group was closed")
            return bool(work.is_completed())

    def _submit(self, task: Callable[[], Any], done: Callable[[Any], None], seconds: float) -> None:
        self._tasks.put((task, done))
        self._unfinished += 1
        if self._unfinished == 1:
            self._deadline = self._loop.call_later(seconds, self._break, f"it did nothing for {seconds:g} s")

    def _work(self) -> None:
        on_gpu = self._device.type == "cuda"
        if on_gpu:
            torch.cuda.set_device(self._device)
        with (
            suppress(RuntimeError),  # the loop has closed
            torch.cuda.stream(_idle_stream(self._device)) if on_gpu else nullcontext(),
        ):
            while (entry := self._tasks.get()) and not self.closed:
                task, done = entry
                try:
                    result = task()
                except Exception as error:  # whatever the back end raises must cost only this group
                    self._loop.call_soon_threadsafe(self._break, first_line(error)[:200])
                    break
                self._loop.call_soon_threadsafe(self._finished, done, result)
                del entry, task, done, result  # otherwise an idle group would keep its last payload alive
        self._abort()
        self._group = None  # tearing a group down may block, so its last reference is dropped on this thread

    def _finished(self, done: Callable[[Any], None], result: Any) -> None:
        if self.closed:
            return
        assert self._deadline
        self._deadline.cancel()
        self._unfinished -= 1
        if self._unfinished:
            self._deadline = self._loop.call_later(MOVE_SECONDS, self._break, f"it did nothing for {MOVE_SECONDS:g} s")
        done(result)

    def _break(self, reason: str) -> None:
        if not self.closed:
            self.close()
            self._broken(reason)

    def close(self) -> None:
        if self.closed:
            return
        self.closed = True
        if self._deadline:
            self._deadline.cancel()
        self._tasks.put(None)
        threading.Thread(target=self._abort, name="kv group abort", daemon=True).start()

    def _abort(self) -> None:
        with self._polling:  # a poll that has begun ends first, and a later one finds the pair closed
            group = self._group
        if group:
            with suppress(RuntimeError):
                group.abort()
