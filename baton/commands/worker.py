"""`baton worker`: one worker."""

import argparse
import logging
import os
import time
from collections.abc import Callable
from functools import partial

from baton import lifeline
from baton.flags import read
from baton.membership import open_registry
from baton.process import run_until_signalled, start_logging
from baton.settings import LogSettings
from decode_worker.role import DecodeRole
from decode_worker.settings import DecodeSettings
from engine.checkpoint import fetch
from engine.host import CoreShare
from engine.loading import load_engine
from engine.settings import EngineSettings
from metadata.settings import MetadataSettings
from prefill_worker.role import PrefillRole
from protocol.keys import Keys
from protocol.settings import ClusterSettings
from protocol.shutdown import Shutdown
from worker.role import Role
from worker.service import serve
from worker.settings import WorkerSettings
from worker.worker import Worker

log = logging.getLogger(__name__)

PROGRESS_SECONDS = 2.0


def run(flags: argparse.Namespace) -> None:
    start_logging(read(LogSettings, flags), flags.role)
    settings, engine_settings = read(WorkerSettings, flags), read(EngineSettings, flags)
    metadata = read(MetadataSettings, flags)
    make_role: Callable[[Worker], Role] = PrefillRole
    if flags.role == "decode":
        make_role = partial(DecodeRole, settings=read(DecodeSettings, flags))
    cluster, registry = read(ClusterSettings, flags), open_registry(metadata)
    keys = Keys.derive(cluster.cluster_secret)
    settings.bind_address(has_secret=keys is not None)  # refuse before the weights are loaded, not after
    share = engine_settings.core_share or ("1/2" if flags.role == "prefill" else "2/2")
    cores = CoreShare.part(share, metadata.folder() / "cores", pin=engine_settings.core_share is not None)
    engine = load_engine(fetch(flags.model, engine_settings.revision), engine_settings, cores, _progress_log())

    async def main(shutdown: Shutdown) -> None:
        worker = Worker(engine, settings, keys, make_role)
        await serve(worker, flags.model, settings, registry, shutdown, pulse=partial(lifeline.tell, "alive"))
        if worker.state == "stalled":
            os._exit(1)  # Python would wait for the thread that hangs

    run_until_signalled(main, cluster.drain_timeout)


def _progress_log() -> Callable[[float], None]:
    due = 0.0

    def progress(fraction: float) -> None:
        nonlocal due
        if time.monotonic() >= due or fraction == 1:
            due = time.monotonic() + PROGRESS_SECONDS
            log.info("loading weights: %d%%", 100 * fraction)

    return progress
