"""Starts a media worker: loads its role's model, and has it join the cluster."""

import argparse
import os

import torch

from baton import lifeline
from baton.engines import choose_device
from baton.extras import require_media
from baton.flags import read
from baton.membership import open_registry
from baton.process import run_until_signalled, start_logging
from baton.settings import LogSettings
from engine.checkpoint import fetch
from engine.gpus import settle_device
from engine.host import keep_activations, usable_cpus
from engine.models.architecture import read_architecture
from engine.models.vision import Eyes
from engine.settings import EngineSettings
from media_worker.settings import MediaSettings
from media_worker.worker import MediaWorker
from metadata.settings import MetadataSettings
from protocol.keys import Keys
from protocol.media import Outcome, Refused, Work
from protocol.orders import Source
from protocol.settings import ClusterSettings
from protocol.shutdown import Shutdown
from protocol.startup import StartupError
from protocol.workers import Fingerprint, MediaRole, Totals
from worker.service import entry_of, serve
from worker.settings import WorkerSettings
from worker.tasks import Perform, Report


def seeing(eyes: Eyes, settings: MediaSettings, totals: Totals) -> Perform:
    """A worker that lacks the libraries still serves text."""
    try:
        require_media("encode")
    except StartupError as error:
        message = f"The worker takes no images: {error}."

        def refuse(_work: Work, _report: Report) -> Outcome:
            raise Refused(message)

        return refuse
    from media_worker.seeing import Seeing

    return Seeing(eyes, settings, totals)


def _load(role: MediaRole, model: str, name: str, flags: argparse.Namespace, totals: Totals) -> tuple[Perform, str]:
    """What does the role's tasks, and for an encode worker the digest of its weights."""
    engine, media = settle_device(read(EngineSettings, flags)), read(MediaSettings, flags)
    device = choose_device(engine, 0)
    usual = torch.float32 if device.type == "cpu" else torch.bfloat16
    dtype = usual if engine.dtype == "auto" else getattr(torch, engine.dtype)
    if role == "encode":
        folder = fetch(model, engine.revision, code=engine.trust_remote_code)
        if (architecture := read_architecture(folder, engine)).image_token is None:
            raise StartupError(f"{model} needs no encode worker: {architecture.blindness}")
        eyes = Eyes(folder, architecture, device)
        source = Source(str(folder), digest=eyes.load(folder)[0])
        eyes.weights = lambda: source
        return seeing(eyes, media, totals), source.digest
    if role == "transcribe":
        from media_worker.hearing import Hearing, fetch_whisper

        return Hearing(fetch_whisper(model, engine.revision), device, dtype, media), ""
    if role == "speak":
        from media_worker.speaking import Speaking, fetch_voice

        return Speaking(fetch_voice(model, engine.revision), name, len(usable_cpus())), ""
    from media_worker.diffusion import Diffusion, fetch_pipeline
    from media_worker.drawing import Drawing
    from media_worker.filming import Filming

    folder = fetch_pipeline(model, engine.revision, engine.trust_remote_code)
    diffusion = Diffusion(folder, device, dtype, engine.trust_remote_code, media)
    keep_activations()
    return Drawing(diffusion) if role == "image" else Filming(diffusion), ""


def run_media_worker(flags: argparse.Namespace) -> None:
    role: MediaRole = flags.role
    start_logging(read(LogSettings, flags), role)
    require_media(role)
    settings, cluster = read(WorkerSettings, flags), read(ClusterSettings, flags)
    registry, keys = open_registry(read(MetadataSettings, flags)), Keys.derive(cluster.cluster_secret)
    settings.bind_address(has_secret=keys is not None)
    name, totals = settings.served_model_name or flags.model, Totals()
    _quieten()
    # Tasks run on another thread. If this one had an OpenMP team too, neither would spin, which costs a third.
    torch.set_num_threads(1)
    perform, weights = _load(role, flags.model, name, flags, totals)
    torch.set_num_threads(len(usable_cpus()))

    async def main(shutdown: Shutdown) -> None:
        worker = MediaWorker(perform, settings, keys, totals)
        info = entry_of(worker, role, name, Fingerprint(weights, "", "", "", "", 0))
        await serve(worker, info, settings, registry, shutdown, lifeline.tell)
        os._exit(0)  # Python's own exit would wait for a task that nobody wants any more

    run_until_signalled(main, cluster.drain_timeout)


def _quieten() -> None:
    """Their warnings quote users' prompts, and their progress bars would fill the log."""
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    os.environ.setdefault("DIFFUSERS_VERBOSITY", "error")
