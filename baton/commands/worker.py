"""`baton worker`: one worker, or one follower of a tensor-parallel worker."""

import argparse
import logging
import os
import time
from collections.abc import Callable
from functools import partial

import torch

from baton import lifeline
from baton.flags import as_variables, read
from baton.membership import open_registry
from baton.process import run_until_signalled, start_logging
from baton.ranks import Ranks, follow
from baton.settings import LogSettings
from decode_worker.role import DecodeRole
from decode_worker.settings import DecodeSettings
from engine.checkpoint import fetch
from engine.engine import Engine
from engine.gpus import settle_device, usable_gpus
from engine.host import CoreShare
from engine.loading import Place, load_engine
from engine.models.shape import read_shape
from engine.models.shard import check_size
from engine.settings import EngineSettings
from engine.weights import Weights
from kv_transfer.nccl import Groups, NcclTransport
from kv_transfer.zeromq import ZmqTransport
from metadata.settings import MetadataSettings
from prefill_worker.role import PrefillRole
from protocol.keys import Keys
from protocol.settings import ClusterSettings
from protocol.shutdown import Shutdown
from protocol.startup import StartupError, first_line
from protocol.workers import Totals
from worker.role import Role
from worker.service import serve
from worker.settings import WorkerSettings
from worker.worker import MakeTransport, Worker

log = logging.getLogger(__name__)

PROGRESS_SECONDS = 2.0


def run(flags: argparse.Namespace) -> None:
    logs, metadata = read(LogSettings, flags), read(MetadataSettings, flags)
    engine_settings, ranks = settle_device(read(EngineSettings, flags)), Ranks()
    start_logging(logs, f"rank {ranks.rank}" if ranks.rank else flags.role)
    device, size = _device(engine_settings, ranks.rank), engine_settings.tensor_parallel_size
    share = engine_settings.core_share or ("1/2" if flags.role == "prefill" else "2/2")
    pin = engine_settings.core_share is not None and device.type == "cpu"
    cores = CoreShare.part(share, metadata.folder() / "cores", pin, ranks.rank, size)
    serve_engine = None if ranks.rank else _service(flags, device)
    folder = fetch(flags.model, engine_settings.revision)
    check_size(read_shape(folder), size)
    with ranks.together():
        arguments = ["worker", flags.role, str(folder.absolute())]
        team = ranks.connect(size, device, arguments, as_variables(LogSettings("error"), metadata, engine_settings))
        engine = load_engine(
            folder, engine_settings, Place(cores, device, team), Weights(folder, _progress_log(ranks.rank))
        )
        (serve_engine or partial(follow, team))(engine)


def _device(settings: EngineSettings, rank: int) -> torch.device:
    if settings.device == "cpu":
        return torch.device("cpu")
    gpus, size = usable_gpus(settings), settings.tensor_parallel_size
    if size > len(gpus):
        raise StartupError(
            f"--tensor-parallel-size {size} needs {size} GPUs, and this worker has {len(gpus)}; lower it"
        )
    try:
        torch.cuda.set_device(gpus[rank])
        major, minor = torch.cuda.get_device_capability()
    except RuntimeError as error:
        raise StartupError(f"CUDA failed ({first_line(error)[:200]}); update the driver, or use --device cpu") from None
    if major < 8:
        raise StartupError(f"GPU {gpus[rank]} has compute capability {major}.{minor}, below 8.0; use --device cpu")
    return torch.device("cuda", gpus[rank])


def _service(flags: argparse.Namespace, device: torch.device) -> Callable[[Engine], None]:
    """Checks the rest of the settings now, before the weights are loaded."""
    settings, cluster = read(WorkerSettings, flags), read(ClusterSettings, flags)
    registry, keys = open_registry(read(MetadataSettings, flags)), Keys.derive(cluster.cluster_secret)
    host, totals = settings.bind_address(has_secret=keys is not None), Totals()
    make_role: Callable[[Worker], Role] = PrefillRole
    if flags.role == "decode":
        make_role = partial(DecodeRole, settings=read(DecodeSettings, flags))
    make_transport: MakeTransport = ZmqTransport
    if settings.transport == "nccl":
        make_transport = partial(NcclTransport, groups=Groups(device, host, settings.max_kv_groups, totals))

    async def main(engine: Engine, shutdown: Shutdown) -> None:
        worker = Worker(engine, settings, keys, totals, make_transport, make_role)
        await serve(worker, flags.model, settings, registry, shutdown, pulse=partial(lifeline.tell, "alive"))
        # Python's own exit would wait for a step that hangs, and abort if a group's thread were still in torch.
        os._exit(int(worker.state == "stalled"))

    return lambda engine: run_until_signalled(partial(main, engine), cluster.drain_timeout)


def _progress_log(rank: int) -> Callable[[float], None]:
    due = 0.0

    def progress(fraction: float) -> None:
        nonlocal due
        if not rank and (time.monotonic() >= due or fraction == 1):
            due = time.monotonic() + PROGRESS_SECONDS
            log.info("loading weights: %d%%", 100 * fraction)

    return progress
