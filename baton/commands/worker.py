"""`baton worker`: one worker, or one follower of a tensor-parallel worker."""

import argparse
import os
from functools import partial

import torch

from baton import lifeline
from baton.engines import Use, run_engine
from baton.flags import read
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
from metadata.settings import MetadataSettings
from prefill_worker.role import PrefillRole
from protocol.keys import Keys
from protocol.settings import ClusterSettings
from protocol.shutdown import Shutdown
from protocol.startup import StartupError
from protocol.workers import RoleName, Totals
from worker.flipping import MakeRole
from worker.service import serve
from worker.settings import WorkerSettings
from worker.worker import MakeTransport, Worker


def run(flags: argparse.Namespace) -> None:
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
    model = read(EngineSettings, flags)
    if name in model.adapters:
        raise StartupError(f"--lora-modules has an adapter with the model's own name, {name}; give it another")
    make_transport: MakeTransport = ZmqTransport
    if settings.transport == "nccl":
        make_transport = partial(NcclTransport, groups=Groups(device, host, settings.max_kv_groups, totals))

    async def main(engine: Engine, shutdown: Shutdown) -> None:
        roles: dict[RoleName, MakeRole] = {"prefill": PrefillRole, "decode": decode}
        worker = Worker(engine, settings, keys, totals, make_transport, roles, flags.role, model.adapters)
        await serve(worker, name, model.revision, settings, registry, shutdown, lifeline.tell)
        # Python's own exit would wait for a step that hangs, and abort if a group's thread were still in torch.
        os._exit(int(worker.state == "stalled"))

    return lambda engine: run_until_signalled(partial(main, engine), cluster.drain_timeout)
