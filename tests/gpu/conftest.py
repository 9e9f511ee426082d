"""These tests run on a GPU under `make gpu-check`. Otherwise Triton is interpreted, and FlashInfer has a stand-in."""

import os
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.gpu import stand_in
from tests.support.programs import unavailable

ON_GPU = "CHECK_GPU" in os.environ
DEVICE = "cuda" if ON_GPU else "cpu"
HEAD_SIZE = 128 if ON_GPU else 64  # FlashInfer takes a minute to build each size, and the benchmark needs 128


def pytest_collection_modifyitems(items):
    for item in items:
        if Path(__file__).parent in item.path.parents:
            item.add_marker("gpu")


@pytest.fixture(params=["triton", "flashinfer"])
def backend(request, monkeypatch):
    if not find_spec("triton"):
        unavailable("Triton is not installed")
    if request.param == "flashinfer":
        if not ON_GPU:
            monkeypatch.setitem(sys.modules, "flashinfer", stand_in)
        elif not find_spec("flashinfer"):
            pytest.skip("FlashInfer is not installed")
        elif not (shutil.which("nvcc") or Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin/nvcc").exists()):
            pytest.skip("FlashInfer needs nvcc")
    return request.param


@pytest.fixture
def true_fp8_rounding(backend, monkeypatch):
    """Triton's interpreter loses the carry when it rounds up to a power of two, which halves the value."""
    import torch
    from triton.runtime import interpreter

    own = interpreter._convert_float

    def convert(values, source, target, rounding):
        if target.is_fp8e4nv():
            return torch.tensor(values).to(torch.float8_e4m3fn).view(torch.uint8).numpy()
        return own(values, source, target, rounding)

    monkeypatch.setattr(interpreter, "_convert_float", convert)
