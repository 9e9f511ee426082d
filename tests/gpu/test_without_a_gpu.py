"""What a machine with no GPU can still find out about the real compiler and the real FlashInfer."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.gpu import stand_in
from tests.gpu.test_engine import SIZES, on_device
from tests.support.engines import generate, job
from tests.support.programs import TOOLS
from tests.support.tiny_models import save_model

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Triton is only for Linux")

SMALLEST_SHARED_MEMORY = 99 << 10
"""For one program, on sm_86 and sm_89."""
LIGHT_NEEDS = ["apache-tvm-ffi<0.2", "portalocker", "nvidia-ml-py", "requests", "tabulate", "einops", "ninja"]
LOCKED = re.search(r"flashinfer-python==(\S+)", (TOOLS.parent / "requirements.lock").read_text())[1]
BIND = """
import inspect, json, operator, sys, flashinfer
for name, positional, named in json.load(sys.stdin):
    signature = inspect.signature(operator.attrgetter(name)(flashinfer))
    bound = signature.bind(*positional, **dict.fromkeys(named))
    assert all(bound.arguments.get(each) == each for each in positional), (name, positional, signature)
    if any(each.kind == each.VAR_KEYWORD for each in signature.parameters.values()):  # it hands them on
        inner = operator.attrgetter(name.replace(".plan", "._plan_impl"))(flashinfer)
        inspect.signature(inner).bind(*positional, **dict.fromkeys(named))
    print(name)
print(flashinfer.__version__)
"""


@pytest.mark.timeout(600)
@pytest.mark.parametrize("architecture", [80, 90])
def test_the_triton_kernels_compile_ahead_of_time(tmp_path, architecture):
    variables = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "tests.gpu.compile_ahead", str(architecture)]
    output = subprocess.check_output(command, env=variables, text=True, cwd=Path(__file__).parents[2])
    kernels = [line.split() for line in output.splitlines()]
    assert {name for name, *_ in kernels} == {"attend", "merge", "norm", "activate", "rotate_and_store", "multiply"}
    assert all(int(size) > 0 and int(shared) <= SMALLEST_SHARED_MEMORY for _, size, shared, _ in kernels)
    assert [name for name, *_, tensor_cores in kernels if tensor_cores == "True"] == [
        "attend",
        "attend",
        "multiply",
        "multiply",
    ] * 2


@pytest.mark.timeout(600)
@pytest.mark.parametrize("version", ["0.6.18", LOCKED, "0.7.8"])
def test_every_call_fits_the_real_flashinfer(tmp_path, monkeypatch, version):
    folder = TOOLS / f"flashinfer-{version}"
    if not (folder / "flashinfer").exists():  # without its several gigabytes of CUDA packages
        install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", "--upgrade", "--target", folder]
        subprocess.run([*install, *LIGHT_NEEDS], check=True)
        subprocess.run([*install, "--no-deps", f"flashinfer-python=={version}"], check=True)
    monkeypatch.setitem(sys.modules, "flashinfer", stand_in)
    generate(on_device(save_model(tmp_path / "model", "qwen3", **SIZES), "flashinfer"), [job([5, 6])])
    variables = os.environ | {"PYTHONPATH": str(folder), "FLASHINFER_WORKSPACE_BASE": str(tmp_path)}
    calls = json.dumps(list(stand_in.CALLS))
    *names, found = subprocess.check_output([sys.executable, "-c", BIND], input=calls, env=variables, text=True).split()
    assert (len(set(names)), found) == (9, version)
