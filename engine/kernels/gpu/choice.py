"""Chooses between FlashInfer and Triton, and says why."""

import logging
import os
import sysconfig
from importlib import import_module
from importlib.util import find_spec

import numpy as np
import torch

from engine.device import marker, upload
from engine.kernels.gpu.flashinfer_backend import FlashInferBackend, objection
from engine.kernels.gpu.step import Fused, pack, unpack
from engine.kernels.interface import AttentionLayer, StepInput
from engine.kernels.reference import token_major
from engine.kv_cache import KvCache
from engine.models.shape import ModelShape
from engine.settings import EngineSettings
from protocol.startup import StartupError, first_line

log = logging.getLogger(__name__)


def choose_fused(
    settings: EngineSettings,
    shape: ModelShape,
    dtype: torch.dtype,
    kv_dtype: torch.dtype,
    device: torch.device,
    is_native: bool = True,
) -> Fused:
    if kv_dtype.itemsize == 1 and device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 9):
        raise StartupError("--kv-cache-dtype fp8 needs a GPU of compute capability 8.9 or more; leave it out")
    why = "--attention-backend asks for it" if settings.attention_backend == "triton" else None
    if not is_native:  # FlashInfer plans ahead, and such a model names its windows only as it runs
        why = why or "the model runs its own code"
    if not (why := why or objection(shape, dtype, kv_dtype)):
        # It runs `ninja`, which pip has put beside this Python.
        os.environ["PATH"] = os.pathsep.join([os.environ.get("PATH", os.defpath), sysconfig.get_path("scripts")])
        try:
            fused = FlashInferBackend(import_module("flashinfer"), shape, dtype, device, settings)
            log.info("trying FlashInfer; the first time, it compiles its kernels with nvcc, which takes minutes")
            _try_out(fused, shape, dtype, device, settings.block_size)
        except Exception as error:  # no nvcc, an unsupported card, a broken install: it raises many kinds
            missing = isinstance(error, ModuleNotFoundError) and error.name == "flashinfer"
            why = "FlashInfer is not installed" if missing else f"FlashInfer failed ({first_line(error)[:200]})"
        else:
            log.info("attention runs on FlashInfer, which takes this model")
            return fused
    if settings.attention_backend == "flashinfer":
        raise StartupError(f"{why}; leave out --attention-backend flashinfer, and Triton is used")
    if not find_spec("triton"):
        raise StartupError(f"{why}, and Triton is not installed; install Baton with its `cuda` extra")
    if device.type == "cpu" and (os.environ.get("TRITON_INTERPRET") != "1" or dtype == torch.bfloat16):
        raise StartupError("on a CPU, --kernels gpu needs TRITON_INTERPRET=1 and --dtype float16 or float32")
    from engine.kernels.gpu.triton_backend import TritonBackend

    log.info("attention runs on Triton: %s", why)
    triton = TritonBackend(shape, dtype, device, settings.block_size)
    try:
        if device.type == "cuda" or not is_native:
            _try_out(triton, shape, dtype, device, settings.block_size)
    except Exception as error:  # its compiler raises many kinds
        raise StartupError(
            f"Triton failed ({first_line(error)[:200]}); it needs a C compiler and Python's headers"
        ) from None
    return triton


def _try_out(fused: Fused, shape: ModelShape, dtype: torch.dtype, device: torch.device, block_size: int) -> None:
    """Runs each operation once, while it is not too late to choose another back end."""
    cache = KvCache(1, token_major(shape, block_size), dtype, device)
    cache.allocate(1)
    norm = torch.ones(shape.head_size, dtype=dtype, device=device)
    rotations = shape.rotations(2).to(device) if shape.rope_frequencies else None
    layer = AttentionLayer(shape, cache, 0, rotations, shape.windows[0], (norm, norm))
    for count in (1, 2):
        rows = list(range(count))
        host = StepInput(*(np.array(each, np.int32) for each in (rows, rows, rows[-1:], [0, count], [0, 1], [0])))
        step = unpack(upload(pack(host, block_size), device), host, graphed=False)
        fused.plan(host, step)
        width = (shape.num_heads + 2 * shape.num_kv_heads) * shape.head_size
        x = fused.attention(torch.ones(count, width, dtype=dtype, device=device), layer, step)
        fused.activate(fused.norm(x, x[0], shape.norm_eps))
    marker(device)()
