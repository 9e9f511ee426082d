"""What a machine with no GPU can still find out about the real FlashInfer."""

import json
import os
import subprocess
import sys
from importlib import metadata

import pytest

from tests.gpu_kit.build import FLASHINFER_NEEDS, ROOT, install, locked_versions, pinned
from tests.support.programs import TOOLS

INSTALLED = next((each.version for each in metadata.distributions(name="flashinfer-python")), None)
VERSIONS = [INSTALLED] if INSTALLED else ["0.6.18", locked_versions()["flashinfer-python"], "0.7.8"]


@pytest.mark.timeout(600)
@pytest.mark.parametrize("version", VERSIONS)
def test_the_real_flashinfer_takes_every_call_and_asks_for_the_precompiled_modules(tmp_path, models, version):
    variables = os.environ | {"FLASHINFER_WORKSPACE_BASE": str(tmp_path), "FLASHINFER_CUDA_ARCH_LIST": "9.0a"}
    if not INSTALLED:
        variables["PYTHONPATH"] = str(folder := TOOLS / f"flashinfer-{version}")
        if not (folder / "flashinfer").exists():  # without its several gigabytes of CUDA packages
            install(folder, [*pinned(FLASHINFER_NEEDS), f"flashinfer-python=={version}"], "--upgrade")
    command = [sys.executable, "-m", "tests.gpu.real_flashinfer", models["qwen2"]]
    report = json.loads(subprocess.check_output(command, env=variables, cwd=ROOT).splitlines()[-1])
    assert report["version"] == version
    assert report["ran"] == report["precompiled"]
    assert len(report["ran"]) == 6  # FA2, FA2 on FP8 and FA3, each with a window and without
