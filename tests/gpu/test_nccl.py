"""The calls that Baton makes to NCCL, between two processes. Without a GPU they go to Gloo.

NCCL refuses two ranks on one card. With one GPU, each process therefore claims to be on a host of its own.
"""

import asyncio
import os
import sys
import threading
import traceback

import torch
from torch import distributed

from baton.engine.distributed.tp_group import Collectives
from baton.engine.platform.device import GraphPool, marker
from baton.kv_transfer import pair as pair_module
from baton.kv_transfer.groups import host_store, new_group
from baton.kv_transfer.pair import SENDER, PairGroup
from tests.gpu.conftest import ON_GPU
from tests.support.processes import forks

HOST, SECONDS = "127.0.0.1", 45


def collectives(store, rank, device):
    group = Collectives(new_group(store, rank, 2, device, HOST, SECONDS))
    part, total = torch.full((4, 4096), rank + 1.0, device=device), torch.zeros(4, 4096, device=device)
    assert [each.mean().item() for each in group.gather(part)] == [1, 2]

    def step():
        total.fill_(10 * (rank + 1))
        group.broadcast(total)
        group.add_sum(total, part.clone())

    step()
    replay = GraphPool(device).capture(step)
    part *= 2
    replay()
    assert total.unique().tolist() == [16]
    return group, replay  # destroying them could hang, which is why a worker never does


async def transfer_and_abort(store, rank, device):
    events = asyncio.Queue()
    pair = PairGroup(lambda: store, rank, device, HOST, lambda: events.put_nowait("formed"), events.put_nowait)
    assert (event := await events.get()) == "formed", event
    payload = (torch.arange(16 << 20, device=device) % 251).to(torch.uint8)
    marker(device)()  # a pair sends from a stream of its own
    if rank == SENDER:
        pair.send(payload, lambda: events.put_nowait(payload))
    else:
        pair.receive(len(payload), events.put_nowait)
    assert torch.equal(await events.get(), payload)
    store.set(f"done {rank}", "")
    store.wait([f"done {1 - rank}"])
    if rank != SENDER:
        pair.receive(len(payload), events.put_nowait)  # nothing is sent
        await asyncio.sleep(0.2)
        thread = next(each for each in threading.enumerate() if each.name == "kv group")
        pair.close()
        await asyncio.to_thread(thread.join)
        if ON_GPU:
            torch.cuda.synchronize()  # it would wait for ever if the receiving kernel still ran
        assert events.empty()


def rank_main(rank, port):
    try:
        device = torch.device("cpu")
        pair_module.MOVE_SECONDS = 600 if ON_GPU else 2  # Gloo cannot be aborted, and gives up only at a time-out
        if ON_GPU:
            os.environ |= {"NCCL_HOSTID": f"rank-{rank}"} if torch.cuda.device_count() == 1 else {}
            torch.cuda.set_device(device := torch.device("cuda", rank % torch.cuda.device_count()))
        store = distributed.TCPStore(HOST, port)
        _kept = collectives(distributed.PrefixStore("steps", store), rank, device)
        asyncio.run(transfer_and_abort(distributed.PrefixStore("pair", store), rank, device))
        store.set(f"end {rank}", "")
        store.wait([f"end {1 - rank}"])
        os._exit(0)
    except BaseException:
        traceback.print_exc()
        sys.stderr.flush()
        os._exit(1)


def test_collectives_run_in_a_graph_and_a_transfer_can_be_aborted():
    _store, port = host_store(HOST, SECONDS)
    ranks = [forks.Process(target=rank_main, args=(rank, port), daemon=True) for rank in range(2)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join(SECONDS)
        process.kill()
    assert [process.exitcode for process in ranks] == [0, 0]
