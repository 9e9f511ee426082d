"""`baton worker`: one worker, or one follower of a tensor-parallel worker."""

import argparse
from functools import partial

import torch
from msgspec import structs

from baton.benchmarks.simulation.engine import simulated_engine
from baton.benchmarks.simulation.profile import read_profile
from baton.decode_worker.role import DecodeRole
from baton.decode_worker.settings import DecodeSettings
from baton.engine.checkpoint.files import fetch
from baton.engine.engine import Engine
from baton.engine.settings import EngineSettings
from baton.kv_transfer.nccl import NcclTransport, PairGroups
from baton.kv_transfer.zeromq import ZmqTransport
from baton.launch.engine import ServeEngine, run_engine
from baton.launch.media_worker import run_media_worker, vision_encoder_runner
from baton.launch.registry import open_registry
from baton.launch.settings import SimulatedWorkers
from baton.media_worker.settings import MediaSettings
from baton.metadata.settings import MetadataSettings
from baton.prefill_worker.role import PrefillRole
from baton.protocol.keys import ClusterKeys
from baton.protocol.settings import ClusterSettings
from baton.protocol.workers import MEDIA_ROLES, RoleName, Totals
from baton.runtime import lifeline
from baton.runtime.exiting import exit_at_once
from baton.runtime.flags import read
from baton.runtime.process import run_until_signalled, start_logging
from baton.runtime.settings import LogSettings
from baton.runtime.shutdown import Shutdown
from baton.runtime.startup import StartupError
from baton.worker.role_switch import MakeRole
from baton.worker.service import entry_of, serve
from baton.worker.settings import WorkerSettings
from baton.worker.worker import MakeTransport, Worker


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


def _service(flags: argparse.Namespace, device: torch.device) -> ServeEngine:
    """Checks the rest of the settings now, before the weights are loaded."""
    settings, cluster = read(WorkerSettings, flags), read(ClusterSettings, flags)
    registry, keys = open_registry(read(MetadataSettings, flags)), ClusterKeys.derive(cluster.cluster_secret)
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
        groups = PairGroups(device, host, settings.max_kv_groups, totals)
        make_transport = partial(NcclTransport, groups=groups, encryption=settings.kv_encryption)

    async def main(engine: Engine, shutdown: Shutdown) -> None:
        roles: dict[RoleName, MakeRole] = {"prefill": PrefillRole, "decode": decode}
        see = vision_encoder_runner(engine.vision_encoder, media, totals) if engine.vision_encoder else None
        worker = Worker(engine, settings, keys, totals, make_transport, roles, flags.role, model.adapters, see)
        info = structs.replace(
            entry_of(worker, "model" if engine.executor else "simulated", flags.role, name, engine.fingerprint),
            max_model_len=engine.max_model_len,
            kernels=engine.kernels,
            kv_block_bytes=engine.cache.block_bytes if engine.executor else 0,
            origin=f"{engine.fingerprint.weights} {model.revision or 'main'}" if engine.executor else "",
            has_experts=engine.has_experts,
            folder=engine.executor.weights.path if engine.executor and engine.executor.weights else "",
        )
        tokens = engine.scheduler.pool.num_blocks * engine.scheduler.block_size
        remark = f": {engine.kernels} kernels, KV for {tokens} tokens"
        await serve(worker, info, settings, registry, shutdown, lifeline.send, remark)
        exit_at_once(int(worker.state == "stalled"))

    return lambda engine: run_until_signalled(partial(main, engine), cluster.drain_timeout)
