"""`python -m tests.gpu.stand_ins MODULE ...` runs a module with the stand-ins, which its child processes get too."""

import os
import runpy
import sys
import tempfile
from pathlib import Path

from tests.gpu.stand_ins import importable_flashinfer

with tempfile.TemporaryDirectory() as folder:
    os.environ |= importable_flashinfer(Path(folder)) | {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1"}
    sys.path.insert(0, folder)
    runpy.run_module(sys.argv.pop(1), run_name="__main__")
