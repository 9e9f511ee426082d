"""Starts a media worker: loads its role's model, and has it join the cluster."""

import argparse
import os

import torch

from baton.engine.checkpoint.files import fetch
from baton.engine.models.registry import read_architecture
from baton.engine.multimodal.encoder import MultiModalEncoder
from baton.engine.platform.gpus import settle_device
from baton.engine.platform.host import keep_activations, usable_cpus
from baton.engine.settings import EngineSettings
from baton.launch.engine import choose_device
from baton.launch.extras import require_media
from baton.launch.registry import open_registry
from baton.media_worker.settings import MediaSettings
from baton.media_worker.worker import MediaWorker
from baton.metadata.settings import MetadataSettings
from baton.protocol.keys import ClusterKeys
from baton.protocol.media import InvalidTask, TaskInput, TaskResult
from baton.protocol.model_spec import WeightSource
from baton.protocol.settings import ClusterSettings
from baton.protocol.workers import Fingerprint, MediaRole, Totals
from baton.runtime import lifeline
from baton.runtime.flags import read
from baton.runtime.process import run_until_signalled, start_logging
from baton.runtime.settings import LogSettings
from baton.runtime.shutdown import Shutdown
from baton.runtime.startup import StartupError
from baton.worker.service import entry_of, serve
from baton.worker.settings import WorkerSettings
from baton.worker.task_runner import ReportProgress, RunTask


def mm_encoder_runner(mm_encoder: MultiModalEncoder, settings: MediaSettings, totals: Totals) -> RunTask:
    """Returns what encodes images. Without the media libraries it refuses them, so the worker still serves text."""
    try:
        require_media("encode")
    except StartupError as error:
        message = f"The worker takes no images: {error}."

        def refuse(_task: TaskInput, _report: ReportProgress) -> TaskResult:
            raise InvalidTask(message)

        return refuse
    from baton.media_worker.mm_encoder import MultiModalEncoderRunner

    return MultiModalEncoderRunner(mm_encoder, settings, totals)


def _load(role: MediaRole, model: str, name: str, flags: argparse.Namespace, totals: Totals) -> tuple[RunTask, str]:
    """Loads the model. Returns the function that runs the role's tasks, and an encode worker's weights digest."""
    engine, media = settle_device(read(EngineSettings, flags)), read(MediaSettings, flags)
    device = choose_device(engine, 0)
    default_dtype = torch.float32 if device.type == "cpu" else torch.bfloat16
    dtype = default_dtype if engine.dtype == "auto" else getattr(torch, engine.dtype)
    if role == "encode":
        folder = fetch(model, engine.revision, code=engine.trust_remote_code)
        if not (architecture := read_architecture(folder, engine)).media.tokens:
            raise StartupError(f"{model} needs no encode worker: {architecture.media.vision_refusal}")
        mm_encoder = MultiModalEncoder(folder, architecture, device, engine.max_image_tokens)
        source = WeightSource(str(folder), digest=mm_encoder.load(folder)[0])
        mm_encoder.weights = lambda: source
        return mm_encoder_runner(mm_encoder, media, totals), source.digest
    if role == "transcribe":
        from baton.media_worker.asr import AsrRunner, fetch_whisper

        return AsrRunner(fetch_whisper(model, engine.revision), device, dtype, media), ""
    if role == "speak":
        from baton.media_worker.tts import TtsRunner, fetch_voice

        return TtsRunner(fetch_voice(model, engine.revision), name, len(usable_cpus())), ""
    from baton.media_worker.diffusion import DiffusionPipelineRunner, fetch_pipeline
    from baton.media_worker.image_generation import ImageRunner
    from baton.media_worker.video_generation import VideoRunner

    folder = fetch_pipeline(model, engine.revision, engine.trust_remote_code)
    diffusion = DiffusionPipelineRunner(folder, device, dtype, engine.trust_remote_code, media)
    keep_activations()
    return ImageRunner(diffusion) if role == "image" else VideoRunner(diffusion), ""


def run_media_worker(flags: argparse.Namespace) -> None:
    role: MediaRole = flags.role
    start_logging(read(LogSettings, flags), role)
    require_media(role)
    settings, cluster = read(WorkerSettings, flags), read(ClusterSettings, flags)
    registry, keys = open_registry(read(MetadataSettings, flags)), ClusterKeys.derive(cluster.cluster_secret)
    settings.bind_address(has_secret=keys is not None)
    name, totals = settings.served_model_name or flags.model, Totals()
    _silence_libraries()
    # Tasks run on another thread. If this thread had an OpenMP team too, neither team would spin-wait, which
    # costs a third of the speed.
    torch.set_num_threads(1)
    run_task, weights_digest = _load(role, flags.model, name, flags, totals)
    torch.set_num_threads(len(usable_cpus()))

    async def main(shutdown: Shutdown) -> None:
        worker = MediaWorker(run_task, settings, keys, totals)
        info = entry_of(worker, "media", role, name, Fingerprint(weights_digest, "", "", "", "", 0))
        await serve(worker, info, settings, registry, shutdown, lifeline.send)
        os._exit(0)  # Python's own exit would wait for a task that nobody wants any more

    run_until_signalled(main, cluster.drain_timeout)


def _silence_libraries() -> None:
    """Warnings of transformers and diffusers quote users' prompts, and their progress bars would fill the log."""
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    os.environ.setdefault("DIFFUSERS_VERBOSITY", "error")
