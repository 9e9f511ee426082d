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
