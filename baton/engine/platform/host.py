"""The cores and memory that this host offers, and one worker's share of the cores."""

import ctypes
import gc
import mmap
import os
import secrets
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil

from baton.engine.platform import cgroups
from baton.runtime.startup import StartupError

_TABLE_BYTES = 64 * 4096
_PREFILL_SIGNAL_SECONDS = 10.0
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_M_ARENA_MAX = -8
_heap_is_frozen = threading.Event()


def _allowed_cpus() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def usable_cpus() -> list[int]:
    """Lists one hardware thread for each physical core, up to a container's CPU quota."""
    by_core: dict[str, int] = {}
    for cpu in _allowed_cpus():
        siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        by_core.setdefault(siblings.read_text() if siblings.exists() else str(cpu), cpu)
    return list(by_core.values())[: cgroups.cpu_quota()]


def free_memory() -> int:
    """Returns the bytes that can be used without swapping or passing a container's limit."""
    free, room = psutil.virtual_memory().available, cgroups.memory_room()
    return free if room is None else min(free, room)


def return_freed_memory() -> None:
    """Returns freed memory to the system. After loading, glibc would keep up to twice the largest tensor's size."""
    if hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)


def freeze_heap() -> None:
    """Makes the garbage collector skip all existing objects. Walking torch and transformers would stall a step."""
    _heap_is_frozen.set()
    gc.collect()
    gc.freeze()


def collect_garbage() -> None:
    """Collects garbage, including frozen objects, among which may be a model that is no longer used."""
    gc.unfreeze()
    gc.collect()
    if _heap_is_frozen.is_set():
        gc.freeze()


def keep_transfer_buffers() -> None:
    """Makes glibc keep freed KV transfer buffers, so that each segment does not fault its pages in again."""
    if hasattr(libc := ctypes.CDLL(None), "mallopt"):
        libc.mallopt(_M_MMAP_THRESHOLD, 8 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 32 << 20)


def keep_activations() -> None:
    """Makes glibc keep the freed activations of a media pipeline, so that their pages are not faulted in again.

    It also limits glibc to one arena, because a thread's own arena would release them whatever the thresholds.
    """
    if hasattr(libc := ctypes.CDLL(None), "mallopt"):
        libc.mallopt(_M_ARENA_MAX, 1)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 1 << 30)


class Core(NamedTuple):
    slot: int
    """The core's index in the lending table."""
    pin_to: int
    """A CPU number, or -1 to let the system choose."""
    owned: bool


@dataclass(frozen=True)
class CoreShare:
    """The cores that a worker runs threads on, its own first. See kernels/native/threads.h."""

    cores: list[Core]
    worker_id: int = 1
    table: Path | None = None
    """The file through which workers lend each other cores; None if there is nobody to lend to."""

    @classmethod
    def alone(cls, threads: int) -> "CoreShare":
        return cls([Core(slot, -1, True) for slot in range(threads)])

    @classmethod
    def part(cls, share: str, table: Path, pin: bool, rank: int = 0, ranks: int = 1) -> "CoreShare":
        """Takes part "I/N" of the cores, which the ranks divide further. With too few cores, workers share some."""
        try:
            index, count = map(int, share.split("/"))
        except ValueError:
            index = count = 0
        if not 1 <= index <= count:
            raise StartupError(f"--core-share {share} is not a part of the cores, such as 1/2")
        cpus, index, count = usable_cpus(), (index - 1) * ranks + rank + 1, count * ranks
        first = (index - 1) * len(cpus) // count
        owned = range(first, max(first + 1, index * len(cpus) // count))
        # Under a quota, other containers would choose the very same CPUs.
        pin = pin and count <= len(cpus) and cgroups.cpu_quota() is None
        cores = [Core(slot, cpu if pin else -1, slot in owned) for slot, cpu in enumerate(cpus)]
        # Pids repeat across containers.
        return cls(cores[first:] + cores[:first], secrets.randbelow(0xFFFF) + 1, table)

    def open_table(self) -> np.ndarray:
        """Maps the lending table. On a full disk it maps a private one, and the worker lends and borrows no cores."""
        if self.table is not None:
            with suppress(OSError), self.table.open("a+b") as file:
                file.truncate(_TABLE_BYTES)
                if hasattr(os, "posix_fallocate"):  # Writing to a page that the disk has no room for would be a SIGBUS.
                    os.posix_fallocate(file.fileno(), 0, _TABLE_BYTES)
                return np.frombuffer(mmap.mmap(file.fileno(), _TABLE_BYTES), np.uint8)
        return np.frombuffer(mmap.mmap(-1, _TABLE_BYTES), np.uint8)


class PrefillSignal:
    """Tells the workers that lend each other cores which of them is running a prefill.

    Each core's second word in the table is a deadline until which its owner counts as prefilling, so a dead worker's
    signal expires.
    """

    def __init__(self, share: CoreShare) -> None:
        self._until = share.open_table().view(np.float64)[1::8]
        self._own = [core.slot for core in share.cores if core.owned]
        self._others = [core.slot for core in share.cores if not core.owned]

    def announce(self, is_prefilling: bool) -> None:
        self._until[self._own] = time.monotonic() + _PREFILL_SIGNAL_SECONDS if is_prefilling else 0

    @property
    def is_any_prefilling(self) -> bool:
        left = self._until[self._others] - time.monotonic()
        return bool(
            ((left > 0) & (left <= _PREFILL_SIGNAL_SECONDS)).any()
        )  # A later deadline was written before a reboot.
