"""FlashInfer's kernels, as nvcc builds them. That takes minutes, so only the GPU kit's `compile` stage runs this."""

import ctypes
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from baton.engine.kernels.gpu import precompile
from tests.gpu.conftest import HEAD_SIZE, ON_GPU

pytestmark = pytest.mark.kit


@pytest.fixture(autouse=True)
def stand_ins(monkeypatch):
    """There are none here."""
    if not ON_GPU:
        monkeypatch.setenv("FLASHINFER_CUDA_ARCH_LIST", "9.0a")


@pytest.mark.needs_gpu
def test_the_modules_of_the_later_stages_are_built():
    import torch

    is_hopper = torch.cuda.get_device_capability()[0] == 9
    wanted = [*precompile.modules(["bfloat16"], [HEAD_SIZE], [False], is_hopper)]
    wanted += precompile.modules(["float16"], [HEAD_SIZE], [False, True], is_hopper)
    libraries = list(precompile.build(wanted))
    assert [path.stat().st_size > 0 for path in libraries] == [True] * len(wanted)


@pytest.mark.rehearsal
def test_the_kit_carries_the_kernels_of_the_8b_model_and_they_load():
    import triton
    import tvm_ffi

    ctypes.CDLL(str(Path(os.environ["LIBRARY_PATH"].split(os.pathsep)[0], "libcuda.so")))
    modules = list(precompile.modules(["bfloat16"], [128], [False], with_fa3=True))
    assert [module.is_aot for module in modules] == [True] * 3
    for module in modules:
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", module.aot_path]
        assert set(re.findall(r"arch = (\w+)", subprocess.check_output(command, text=True))) == {"sm_90a"}
        assert tvm_ffi.load_module(str(module.aot_path)).implements_function("paged_run")


@pytest.mark.rehearsal
def test_nvcc_compiles_a_kernel_of_fa3_from_the_trimmed_package():
    *_, module = precompile.modules(["float16"], [128], [True], with_fa3=True)
    module.write_ninja()
    target = next(each for each in module.get_object_paths() if re.search(r"paged.*mask_1", each.name))
    subprocess.run([Path(sys.executable).with_name("ninja"), "-C", module.build_dir, target], check=True)
    assert target.stat().st_size > 100_000
