"""Aborting a pair on a GPU, with a stand-in for NCCL's group whose abort is slow."""

import asyncio
import threading
import time
from types import SimpleNamespace

import pytest
import torch

from baton.kv_transfer import pair
from tests.support.processes import wait_for


class SlowGroup:
    """In torch, `is_completed` keeps the GIL while it waits for a mutex that `abort` holds. So they must never meet."""

    def __init__(self):
        self.polls = self.aborts = self.meetings = 0
        self.is_polling = self.is_aborting = False
        self.slow_polls = threading.Event()

    def rank(self):
        return pair.SENDER

    def send(self, *_):
        return SimpleNamespace(is_completed=self._is_completed)

    def _is_completed(self):
        self.is_polling, self.polls = True, self.polls + 1
        if self.slow_polls.is_set():
            time.sleep(0.2)
        self.meetings += self.is_aborting
        self.is_polling = False
        return False

    def abort(self):
        self.is_aborting = True
        time.sleep(0.3)
        self.is_aborting, self.aborts = False, self.aborts + 1


@pytest.mark.parametrize("moment", ["between two polls", "during a poll"])
def test_an_abort_never_meets_a_poll(monkeypatch, moment):
    group = SlowGroup()
    monkeypatch.setattr(pair, "new_group", lambda *_, **__: group)
    monkeypatch.setattr(pair, "_POLL_SECONDS", 0.1)
    if moment == "during a poll":
        group.slow_polls.set()

    async def form_and_close():
        forming = pair.PairGroup(lambda: None, pair.SENDER, torch.device("meta"), "", print, print)
        wait_for(lambda: group.polls and group.is_polling == (moment == "during a poll"), "a poll")
        forming.close()
        wait_for(lambda: group.aborts == 2, "the closing thread and the pair's own to abort")

    asyncio.run(form_and_close())
    assert group.meetings == 0
