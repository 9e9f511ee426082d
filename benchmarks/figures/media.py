"""What serving adds to calling a diffusers pipeline directly, in one run: `make bench-media`.

The pipelines have random weights, which changes nothing in what they cost.
"""

import base64
import io
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import diffusers
import httpx
import torch
from PIL import Image
from rich.console import Console
from rich.table import Table

from baton.benchmarks.figures.pipelines import save_image_pipeline, save_video_pipeline
from baton.benchmarks.figures.server import baton_serve
from baton.engine.platform.host import usable_cpus

ROUNDS = 15
COMMON = {"prompt": "a fox in the snow", "num_inference_steps": 20}
IMAGE = COMMON | {"width": 256, "height": 256}
VIDEO = COMMON | {"width": 128, "height": 128, "num_frames": 17}


def timed(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def image_from(http: httpx.Client) -> None:
    reply = http.post("/v1/images/generations", json=IMAGE).raise_for_status()
    Image.open(io.BytesIO(base64.b64decode(reply.json()["data"][0]["b64_json"]))).load()


def video_from(http: httpx.Client) -> None:
    http.post("/v1/videos/generations", json=VIDEO).raise_for_status()


def video_job(http: httpx.Client) -> None:
    path = f"/v1/videos/{http.post('/v1/videos', json=VIDEO).raise_for_status().json()['id']}"
    while http.get(path).json()["status"] in ("queued", "in_progress"):
        time.sleep(0.1)
    http.get(f"{path}/content").raise_for_status()


def direct(folder: Path, arguments: dict[str, Any]) -> Callable[[], object]:
    """Returns a direct call of the pipeline, which only computes the pixels and encodes no file."""
    pipeline = diffusers.DiffusionPipeline.from_pretrained(folder)
    pipeline.set_progress_bar_config(disable=True)
    return partial(pipeline, **arguments)


def main() -> None:
    torch.set_num_threads(len(usable_cpus()))
    table = Table("Work", "Direct", "Served", "Serving adds", "Range", title=f"Medians of {ROUNDS} pairs")
    with tempfile.TemporaryDirectory() as folder:
        images, videos = save_image_pipeline(Path(folder, "images"), 32), save_video_pipeline(Path(folder, "videos"), 8)
        with (
            baton_serve(f"--image-model={images}", f"--video-model={videos}") as server,
            httpx.Client(base_url=server.url, timeout=None) as http,
        ):
            for name, own, served in [
                ("An image", direct(images, IMAGE), partial(image_from, http)),
                ("A video", direct(videos, VIDEO), partial(video_from, http)),
                ("A video as a job", direct(videos, VIDEO), partial(video_job, http)),
            ]:
                pairs = [(timed(own), timed(served)) for _ in range(1 + ROUNDS)][1:]
                added = [through / alone - 1 for alone, through in pairs]
                times = (f"{statistics.median(column):.2f} s" for column in zip(*pairs, strict=True))
                table.add_row(name, *times, f"{statistics.median(added):.1%}", f"{min(added):.0%} to {max(added):.0%}")
    Console().print(table)


if __name__ == "__main__":
    main()
