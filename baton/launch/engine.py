"""Builds a worker's engine from the command's flags, with one process for each tensor-parallel rank."""

import argparse
import logging
import os
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from baton.engine.builder import RankPlacement, build_engine
from baton.engine.checkpoint.weights import Weights
from baton.engine.distributed.tp_group import TPGroup
from baton.engine.engine import Engine
from baton.engine.models.registry import read_architecture
from baton.engine.planning.fit import check_without_weights
from baton.engine.platform.file_cache import FileCache
from baton.engine.platform.gpus import settle_device, usable_gpus
from baton.engine.platform.host import CoreShare, freeze_heap
from baton.engine.settings import EngineSettings
from baton.launch.download import fetch_checked
from baton.launch.ranks import RankProcesses, follow
from baton.metadata.settings import MetadataSettings
from baton.runtime.descriptors import allow_many_files
from baton.runtime.exiting import exiting_at_once
from baton.runtime.flags import as_variables, read
from baton.runtime.process import start_logging
from baton.runtime.settings import LogSettings
from baton.runtime.startup import StartupError, first_line

log = logging.getLogger(__name__)

PROGRESS_SECONDS = 2.0

ServeEngine = Callable[[Engine], None]


def run_engine(
    flags: argparse.Namespace, role: str, settings: EngineSettings, prepare: Callable[[torch.device], ServeEngine]
) -> None:
    """Builds the engine, serves with it, and then ends the process.

    The leader calls `prepare` before the weights are loaded, and gets the function that serves with the engine. A
    follower rank only carries out the leader's commands.
    """
    logs, metadata = read(LogSettings, flags), read(MetadataSettings, flags)
    settings, ranks = settle_device(settings), RankProcesses()
    start_logging(logs, f"rank {ranks.rank}" if ranks.rank else role)
    device, size = choose_device(settings, ranks.rank), settings.tensor_parallel_size
    serve = None if ranks.rank else prepare(device)
    folder = fetch_checked(flags.model, settings, check_without_weights)
    architecture = read_architecture(folder, settings)
    architecture.shard(TPGroup(size=size), settings.enable_expert_parallel)
    if architecture.pooling and role != "prefill":
        raise StartupError(f"{flags.model} generates no text, so it needs no decode worker; use `baton worker prefill`")
    share = settings.core_share or ("1/2" if role == "prefill" else "2/2")
    pin = settings.core_share is not None and device.type == "cpu"
    cores = CoreShare.part(share, metadata.folder() / "cores", pin, ranks.rank, size)
    with exiting_at_once(), ranks.failing_together():
        arguments = ["worker", role, str(folder.absolute())]
        tp_group = ranks.connect(
            size, device, arguments, as_variables(LogSettings("error", logs.log_format), metadata, settings)
        )
        placement = RankPlacement(cores, device, tp_group, _weight_cache(settings))
        engine = build_engine(folder, settings, placement, Weights(folder, _progress_log(ranks.rank)))
        freeze_heap()
        (serve or partial(follow, ranks, tp_group))(engine)


def choose_device(settings: EngineSettings, rank: int) -> torch.device:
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


def _weight_cache(settings: EngineSettings) -> FileCache | None:
    if settings.uses_gpu_kernels or not settings.weight_cache_gib:
        return None
    allow_many_files()  # Each matrix keeps a file open.
    given = settings.weight_cache_dir or f"{os.environ.get('XDG_CACHE_HOME') or '~/.cache'}/baton/weights"
    folder = Path(os.path.expanduser(given))  # noqa: PTH111 (pathlib's raises for an unknown user)
    if str(folder).startswith("~"):
        log.warning(
            "this worker keeps its own copy of the weights, because %s has no home; give --weight-cache-dir", given
        )
        return None
    return FileCache(folder, int(settings.weight_cache_gib * 2**30))


def _progress_log(rank: int) -> Callable[[float], None]:
    due = 0.0

    def progress(fraction: float) -> None:
        nonlocal due
        if not rank and (time.monotonic() >= due or fraction == 1):
            due = time.monotonic() + PROGRESS_SECONDS
            log.info("loading weights: %d%%", 100 * fraction)

    return progress
