"""`make chaos`: promises 1 and 2, while workers and etcd keep failing."""

import os
import random
import signal
import statistics
import threading
import time
from collections import Counter
from itertools import pairwise

import psutil
import pytest

from tests.chaos.traffic import Traffic, mixed_requests
from tests.support.cluster import Cluster, essence, events
from tests.support.engines import random_tokens
from tests.support.processes import wait_for

FAULTS, SEED = int(os.environ.get("FAULTS", "100")), int(os.environ.get("SEED", "0"))
ROLES = ["prefill", "prefill", "decode", "decode"]
SMALL_POOL = {"kv_cache_tokens": 4096}  # so that jobs are refused and preempted too
MIB = 1 << 20

pytestmark = [pytest.mark.chaos, pytest.mark.timeout(600 + 15 * FAULTS)]


class Saboteur:
    """Faults overlap: it waits neither for a replacement nor for a thaw, so at times a whole pool is gone."""

    def __init__(self, cluster, etcd, rng):
        self._cluster, self._etcd, self._rng = cluster, etcd, rng
        self._thaws = []
        self._drained = []
        self.done = Counter()
        self.largest_worker = 0

    def strike(self):
        (fault,) = self._rng.choices(["kill", "freeze", "drain", "etcd restart"], [4, 2, 3, 1])
        index, seconds = self._rng.randrange(len(ROLES)), self._rng.uniform(0.2, 6)
        self.done[fault] += 1
        if fault == "etcd restart":
            self._etcd.kill()
            self._etcd.members[0].start()
            return
        worker = self._cluster.workers[index]
        worker.wait_for_log("is ready")
        self.largest_worker = max(self.largest_worker, resident(worker))
        worker.signal({"kill": signal.SIGKILL, "freeze": signal.SIGSTOP, "drain": signal.SIGTERM}[fault])
        if fault == "freeze":
            self._thaws.append(threading.Timer(seconds, worker.signal, [signal.SIGCONT]))
            self._thaws[-1].start()
            return
        self._drained += [worker] * (fault == "drain")
        self._cluster.workers[index] = self._cluster.add_worker(ROLES[index], wait=False, **SMALL_POOL)

    def finish(self):
        for thaw in self._thaws:
            thaw.join()
        assert {worker.wait() for worker in self._drained} <= {0}


def resident(process):
    return psutil.Process(process.pid).memory_info().rss


def test_no_request_fails_or_changes(etcd_cluster, etcd):
    cluster, rng = etcd_cluster.with_workers(*ROLES, **SMALL_POOL), random.Random(SEED)
    routers = [cluster.router, cluster.add_router(split="auto")]
    routers[1].wait_for_log("ready to serve")
    saboteur = Saboteur(cluster, etcd, rng)
    with Traffic([router.url for router in routers], mixed_requests(rng, 40), SEED, clients=10) as traffic:

        def await_answers(count):
            wanted = traffic.counts["answered"] + count
            wait_for(lambda: traffic.problems or traffic.counts["answered"] >= wanted, "answers", 120)
            assert not traffic.problems

        await_answers(100)
        warm_worker, memory = max(map(resident, cluster.workers)), []
        for _ in range(FAULTS):
            saboteur.strike()
            await_answers(rng.randint(2, 10))
            memory.append(sum(map(resident, routers)))
        saboteur.finish()
    assert not traffic.problems

    totals = Counter()
    for router in routers:
        cluster.use(router)
        for worker in cluster.workers:
            cluster.wait_for_worker(worker)
        assert cluster.total("kv_blocks_held") == cluster.metric("baton_queued_jobs") == 0
        totals.update({name: int(cluster.metric(f"baton_{name}_total")) for name in ("recoveries", "moves")})
    early, late = memory[FAULTS // 4], memory[-1]
    print(f"\nseed {SEED}: {dict(saboteur.done)}\nrequests: {dict(traffic.counts)}, none failed; {dict(totals)}")
    print(f"both routers: {early / MIB:.1f} MiB after a quarter of the faults, {late / MIB:.1f} MiB at the end")
    print(f"largest worker: {warm_worker / MIB:.1f} MiB before, {saboteur.largest_worker / MIB:.1f} MiB at any fault")
    assert totals["recoveries"] > 0
    assert late < early + 10 * MIB
    assert saboteur.largest_worker < warm_worker + 20 * MIB


def test_the_pause_that_a_client_sees(tmp_path, real_model, etcd):
    """The longest gap in one stream, whose decode worker fails at a context of 200 tokens. It is only reported."""
    rounds = 5 if FAULTS >= 100 else 1
    with Cluster(tmp_path, real_model, etcd=etcd.url) as cluster:
        cluster.add_router(split="auto")
        cluster.with_workers(*ROLES, kv_cache_tokens=2048)
        for name, number in {"kill": signal.SIGKILL, "drain": signal.SIGTERM, "freeze": signal.SIGSTOP}.items():
            pauses = [longest_gap(cluster, random_tokens(150, f"{name} {n}"), number) for n in range(rounds)]
            print(
                f"\npause after a {name}: median {statistics.median(pauses):.2f} s, worst {max(pauses):.2f} s", end=""
            )


def longest_gap(cluster, prompt, number):
    chunks, times = [], []
    with cluster.stream(prompt, max_tokens=90) as reply:
        victim = cluster.decode_worker_of(reply)
        for chunk in events(reply):
            chunks.append(chunk)
            times.append(time.perf_counter())
            if len(chunks) == 50:
                victim.signal(number)
    assert essence(chunks) == cluster.answer(prompt, max_tokens=90)
    victim.kill()
    cluster.add_worker("decode", kv_cache_tokens=2048)
    return max(later - earlier for earlier, later in pairwise(times[49:]))
