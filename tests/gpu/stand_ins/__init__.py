"""What stands in for CUDA and FlashInfer on a machine with no GPU."""

import os
from pathlib import Path


def importable_flashinfer(folder):
    """The variables with which `import flashinfer` gives the stand-in in a new process."""
    (folder / "flashinfer.py").write_text("from tests.gpu.stand_ins.flashinfer import *\n")
    searched = [str(folder), str(Path(__file__).parents[3]), *filter(None, [os.environ.get("PYTHONPATH")])]
    return {"PYTHONPATH": os.pathsep.join(searched)}
