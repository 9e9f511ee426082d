"""`baton serve`: a router and workers on this machine."""

import argparse
import atexit
import json
import shlex
import shutil
import time
from dataclasses import replace

from baton import listening
from baton.flags import as_variables, read
from baton.process import run_until_signalled, start_logging
from baton.settings import LogSettings, PoolSettings, SimulatedWorkers
from baton.supervisor import Child, Supervisor
from decode_worker.settings import DecodeSettings
from engine.checkpoint import fetch
from engine.gpus import settle_device, share_out, usable_gpus
from engine.host import free_memory
from engine.settings import EngineSettings
from metadata.settings import MetadataSettings, default_state_dir
from protocol.settings import ClusterSettings
from router.settings import AccessSettings, HttpSettings, RouterSettings, StoreSettings
from worker.settings import WorkerSettings

ROUTER_BYTES = 200 << 20


def run(flags: argparse.Namespace) -> None:
    began = time.monotonic()
    logs, pools, metadata = read(LogSettings, flags), read(PoolSettings, flags), read(MetadataSettings, flags)
    http, access, router = read(HttpSettings, flags), read(AccessSettings, flags), read(RouterSettings, flags)
    engine, worker, decode = read(EngineSettings, flags), read(WorkerSettings, flags), read(DecodeSettings, flags)
    cluster, simulated = read(ClusterSettings, flags), read(SimulatedWorkers, flags)
    engines = _engines(replace(engine, device="cpu") if simulated.simulate else settle_device(engine), pools)
    start_logging(logs, "serve")
    worker.bind_address(has_secret=cluster.cluster_secret is not None)
    listener = listening.listen(http.host, http.port)
    port, url = listener.getsockname()[1], listening.url_of(listener, http)
    if metadata.state_dir is None and port != HttpSettings.port:  # two servers must not share their workers
        state_dir = default_state_dir(f"port-{port}")
        if http.port == 0 and not state_dir.exists():  # nobody will ask for that port again
            atexit.register(shutil.rmtree, state_dir, ignore_errors=True)
        metadata = replace(metadata, state_dir=str(state_dir))
    metadata = replace(metadata, state_dir=str(metadata.folder()))
    folder = fetch(flags.model, engine.revision, weights=not simulated.simulate)
    name = simulated.name(worker.served_model_name or flags.model)

    roles = ["prefill"] * pools.prefill + ["decode"] * pools.decode
    shared = as_variables(logs, metadata, cluster)
    own = as_variables(access, replace(router, min_workers=len(roles)), read(StoreSettings, flags))
    children = listening.routers(http, listener, shared | own)
    memory_mib = engine.memory_share_mib or max(1, (free_memory() - ROUTER_BYTES * len(children)) // len(roles) >> 20)
    worker = replace(worker, served_model_name=name, control_port=0, kv_port=0, health_port=None)
    for number, (role, share) in enumerate(zip(roles, engines, strict=True), 1):
        share = replace(share, core_share=f"{number}/{len(roles)}", memory_share_mib=memory_mib)
        variables = shared | as_variables(share, worker, decode, simulated)
        children.append(Child(f"{role} worker", ["worker", role, str(folder.absolute())], variables))

    def announce() -> None:
        needs_key = bool(access.api_key or access.api_key_file)
        print(_banner(url, name, pools, metadata, needs_key, time.monotonic() - began), flush=True)

    run_until_signalled(Supervisor(children, announce).run, cluster.drain_timeout)


def _engines(engine: EngineSettings, pools: PoolSettings) -> list[EngineSettings]:
    """Those of the prefill workers and then of the decode workers, each with its GPUs."""
    prefill = [pools.prefill_tensor_parallel_size or engine.tensor_parallel_size] * pools.prefill
    decode = [pools.decode_tensor_parallel_size or engine.tensor_parallel_size] * pools.decode
    engines = [replace(engine, tensor_parallel_size=size) for size in prefill + decode]
    if engine.device == "cpu":
        return engines
    return [
        replace(each, gpus=tuple(map(str, gpus)), gpu_memory_utilization=engine.gpu_memory_share * fraction)
        for each, (gpus, fraction) in zip(engines, share_out(usable_gpus(engine), prefill, decode), strict=True)
    ]


def _banner(
    url: str, model: str, pools: PoolSettings, metadata: MetadataSettings, needs_key: bool, seconds: float
) -> str:
    question = [{"role": "user", "content": "What is the capital of France?"}]
    body = json.dumps({"model": model, "messages": question, "temperature": 0, "max_tokens": 64})
    key = ' -H "authorization: Bearer $BATON_API_KEY"' if needs_key else ""
    return f"""
Baton is ready at {url} after {seconds:.1f} s
  model    {model}
  workers  {pools.prefill} prefill, {pools.decode} decode
  state    {metadata.state_dir}

{"Put a key in BATON_API_KEY, and try" if needs_key else "Try"} it with `baton chat --url {url}`, or:

  curl {url}/v1/chat/completions -H 'content-type: application/json'{key} \\
    -d {shlex.quote(body)}

Ctrl-C stops everything.
"""
