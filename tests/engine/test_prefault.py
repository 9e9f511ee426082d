"""A CPU's KV pool has its memory committed a little ahead of its use, and no further."""

import ctypes
import mmap
import sys

import numpy as np
import pytest

from baton.engine.kv_cache import prefault
from tests.support.processes import wait_for

PAGE = mmap.PAGESIZE


def resident_blocks(pool):
    flags = np.zeros(pool.shape[:2], np.uint8)
    address, size = ctypes.c_void_p(pool.ctypes.data), ctypes.c_size_t(pool.nbytes)
    assert ctypes.CDLL(None).mincore(address, size, ctypes.c_void_p(flags.ctypes.data)) == 0
    return (flags & 1).sum(axis=1).tolist()


@pytest.mark.skipif(sys.platform != "linux", reason="needs MADV_POPULATE_WRITE")
def test_the_next_blocks_of_every_layer_are_committed_and_none_is_changed(monkeypatch):
    monkeypatch.setattr(prefault, "AHEAD_BYTES", 3 * 16 * PAGE)
    memory = mmap.mmap(-1, 3 * 100 * PAGE, mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_NOHUGEPAGE)
    try:
        memory.madvise(prefault._MADV_POPULATE_WRITE, 0, PAGE)
    except OSError:
        pytest.skip("needs Linux 5.14")
    pool = np.frombuffer(memory, np.uint8).reshape(3, 100, PAGE)
    pool[:, 5] = 7
    prefaulter = prefault.Prefaulter(pool)
    for block, expected in ((0, 16), (30, 46), (99, 100)):
        prefaulter.reach(block)
        wait_for(lambda expected=expected: resident_blocks(pool) == [expected] * 3, "the blocks")
    prefaulter.close()
    assert (pool[:, 5] == 7).all() and pool.sum() == 3 * 7 * PAGE
