"""`baton worker`: one worker, or one follower of a tensor-parallel worker."""

import argparse
from functools import partial

import torch
from msgspec import structs

from baton import lifeline
from baton.engines import Use, run_engine
from baton.exiting import exit_at_once
from baton.flags import read
from baton.media import run_media_worker, seeing
from baton.membership import open_registry
from baton.process import run_until_signalled, start_logging
from baton.settings import LogSettings, SimulatedWorkers
from benchmarks.simulation.engine import simulated_engine
from benchmarks.simulation.profile import read_profile
from decode_worker.role import DecodeRole
from decode_worker.settings import DecodeSettings
from engine.checkpoint import fetch
from engine.engine import Engine
from engine.settings import EngineSettings
from kv_transfer.nccl import Groups, NcclTransport
from kv_transfer.zeromq import ZmqTransport
from media_worker.settings import MediaSettings
from metadata.settings import MetadataSettings
from prefill_worker.role import PrefillRole
from protocol.keys import Keys
from protocol.settings import ClusterSettings
from protocol.shutdown import Shutdown
from protocol.startup import StartupError
from protocol.workers import MEDIA_ROLES, RoleName, Totals
from worker.flipping import MakeRole
from worker.service import entry_of, serve
from worker.settings import WorkerSettings
from worker.worker import MakeTransport, Worker


def run(flags: argparse.Namespace) -> None:
    if flags.role in MEDIA_ROLES:
        run_media_worker(flags)
        return
    settings, simulate = read(EngineSettings, flags), read(SimulatedWorkers, flags).simulate
    if simulate is None:
        run_engine(flags, flags.role, settings, partial(_service, flags))
        return
    start_logging(read(LogSettings, flags), flags.role)
    profile, use = read_profile(simulate), _service(flags, torch.device("cpu"))
    folder = fetch(flags.model, settings.revision, weights=False, code=settings.trust_remote_code)
    use(simulated_engine(folder, settings, profile))


def _service(flags: argparse.Namespace, device: torch.device) -> Use:
    """Checks the rest of the settings now, before the weights are loaded."""
    settings, cluster = read(WorkerSettings, flags), read(ClusterSettings, flags)
    registry, keys = open_registry(read(MetadataSettings, flags)), Keys.derive(cluster.cluster_secret)
    host, totals = settings.bind_address(has_secret=keys is not None), Totals()
    name = read(SimulatedWorkers, flags).name(settings.served_model_name or flags.model)
    decode = partial(DecodeRole, settings=read(DecodeSettings, flags))
    model, media = read(EngineSettings, flags), read(MediaSettings, flags)
    if name in model.adapters:
        raise StartupError(f"--lora-modules has an adapter with the model's own name, {name}; give it another")
    advice = f"between two GPUs, give both workers {settings.nccl_flags}, and on two hosts also --trusted-network"
    make_transport: MakeTransport = partial(
        ZmqTransport, advice=advice if device.type == "cuda" else None, encryption=settings.kv_encryption
    )
    if settings.transport == "nccl":
        groups = Groups(device, host, settings.max_kv_groups, totals)
        make_transport = partial(NcclTransport, groups=groups, encryption=settings.kv_encryption)

    async def main(engine: Engine, shutdown: Shutdown) -> None:
        roles: dict[RoleName, MakeRole] = {"prefill": PrefillRole, "decode": decode}
        see = seeing(engine.eyes, media, totals) if engine.eyes else None
        worker = Worker(engine, settings, keys, totals, make_transport, roles, flags.role, model.adapters, see)
        info = structs.replace(
            entry_of(worker, flags.role, name, engine.fingerprint),
            max_model_len=engine.max_model_len,
            kernels=engine.kernels,
            kv_block_bytes=engine.cache.block_bytes if engine.holder else 0,
            keeps_records=True,
            origin=f"{engine.fingerprint.weights} {model.revision or 'main'}" if engine.holder else "",
            has_experts=engine.has_experts,
            folder=engine.holder.weights.path if engine.holder and engine.holder.weights else "",
        )
        tokens = engine.scheduler.pool.num_blocks * engine.scheduler.block_size
        remark = f": {engine.kernels} kernels, KV for {tokens} tokens"
        await serve(worker, info, settings, registry, shutdown, lifeline.tell, remark)
        exit_at_once(int(worker.state == "stalled"))

    return lambda engine: run_until_signalled(partial(main, engine), cluster.drain_timeout)
