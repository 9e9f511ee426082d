"""`baton serve`: a router and workers on this machine."""

import argparse
import json
import logging
import shlex
import time
from dataclasses import replace

from baton import listening
from baton.flags import as_variables, read
from baton.process import run_until_signalled, start_logging
from baton.settings import LogSettings, PoolSettings
from baton.supervisor import Child, Supervisor
from decode_worker.settings import DecodeSettings
from engine.checkpoint import fetch
from engine.host import free_memory
from engine.settings import EngineSettings
from metadata.settings import MetadataSettings, default_state_dir
from router.settings import RouterSettings
from worker.settings import WorkerSettings

log = logging.getLogger(__name__)

ROUTER_BYTES = 200 << 20


def run(flags: argparse.Namespace) -> None:
    began = time.monotonic()
    logs, pools, metadata = read(LogSettings, flags), read(PoolSettings, flags), read(MetadataSettings, flags)
    router, engine = read(RouterSettings, flags), read(EngineSettings, flags)
    worker, decode = read(WorkerSettings, flags), read(DecodeSettings, flags)
    start_logging(logs, "serve")
    listener = listening.listen(router.host, router.port)
    port = listener.getsockname()[1]
    if metadata.state_dir is None and port != RouterSettings.port:  # two servers must not share their workers
        metadata = replace(metadata, state_dir=str(default_state_dir(f"port-{port}")))
    metadata = replace(metadata, state_dir=str(metadata.folder()))
    folder = fetch(flags.model, engine.revision)
    name = worker.served_model_name or flags.model

    roles = ["prefill"] * pools.prefill + ["decode"] * pools.decode
    memory_mib = engine.memory_share_mib or max(1, (free_memory() - ROUTER_BYTES) // len(roles) >> 20)
    shared = as_variables(logs, metadata)
    children = [
        Child(
            "router",
            ["router"],
            shared
            | as_variables(replace(router, min_workers=len(roles)))
            | {listening.VARIABLE: str(listener.fileno())},
            descriptors=(listener.fileno(),),
        )
    ]
    for number, role in enumerate(roles, 1):
        share = replace(engine, core_share=f"{number}/{len(roles)}", memory_share_mib=memory_mib)
        variables = shared | as_variables(share, replace(worker, served_model_name=name), decode)
        children.append(Child(f"{role} worker", ["worker", role, str(folder.absolute())], variables))

    announced = False

    def told(child: Child, kind: str, text: str) -> None:
        nonlocal announced
        if kind == "ready" and not announced:
            announced = True
            print(_banner(listening.url_of(listener), name, pools, metadata, time.monotonic() - began), flush=True)

    run_until_signalled(Supervisor(children, told).run)


def _banner(url: str, model: str, pools: PoolSettings, metadata: MetadataSettings, seconds: float) -> str:
    question = [{"role": "user", "content": "What is the capital of France?"}]
    body = json.dumps({"model": model, "messages": question, "temperature": 0, "max_tokens": 64})
    return f"""
Baton is ready at {url} after {seconds:.1f} s
  model    {model}
  workers  {pools.prefill} prefill, {pools.decode} decode
  state    {metadata.state_dir}

Try it with `baton chat --url {url}`, or:

  curl {url}/v1/chat/completions -H 'content-type: application/json' \\
    -d {shlex.quote(body)}

Ctrl-C stops everything.
"""
