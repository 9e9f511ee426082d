"""Serves a model through the real FlashInfer's Python, with its compiled modules replaced by ones that do nothing.

So FlashInfer itself checks Baton's arguments, shapes and types, and says which modules it would load. It is a program
of its own, because it has to make torch believe in a Hopper card. It prints those modules, and the precompiled ones.
"""

import json
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
from triton.runtime.jit import KernelInterface

from baton.engine.kernels.gpu import precompile
from baton.engine.kernels.gpu.flashinfer_backend import import_flashinfer
from tests.gpu.conftest import HEAD_SIZE
from tests.gpu.models import on_device
from tests.support.engines import generate, job, random_tokens


def pretend_to_have_a_gpu():
    empty, card = torch.empty, SimpleNamespace(major=9, minor=0, multi_processor_count=132, name="NVIDIA H100")
    torch.empty = lambda *sizes, pin_memory=False, **options: empty(*sizes, **options)
    torch.cuda.Event = torch.cuda.current_stream = torch.cuda.device = mock.MagicMock()
    torch.cuda.is_current_stream_capturing = lambda: False
    torch.cuda.get_device_properties = lambda *_: card
    torch.cuda.get_device_capability = lambda *_: (9, 0)
    KernelInterface.__getitem__ = lambda *_: lambda *_, **__: None
    for module in [module for name, module in sys.modules.items() if name.startswith("flashinfer")]:
        if "get_compute_capability" in vars(module):
            module.get_compute_capability = lambda _: (9, 0)


def main():
    flashinfer, modules = import_flashinfer(), {}
    pretend_to_have_a_gpu()

    def load_nothing(module):
        return modules.setdefault(module.name, mock.MagicMock(**{"plan.return_value": [0] * 20}))

    flashinfer.jit.core.JitSpec.build_and_load = load_nothing
    for kv_type in ("auto", "fp8"):
        engine = on_device(Path(sys.argv[1]), "flashinfer", kv_cache_dtype=kv_type)
        assert not engine.warnings, engine.warnings
        generate(engine, [job(random_tokens(length, 0), 3, logprobs=None) for length in (1, 30)], 20)
    report = {"version": flashinfer.__version__}
    report["ran"] = sorted(name for name, module in modules.items() if module.paged_run.called)
    report["precompiled"] = sorted(
        each.name for each in precompile.modules(["float16"], [HEAD_SIZE], [False, True], True)
    )
    print(json.dumps(report))


if __name__ == "__main__":
    main()
