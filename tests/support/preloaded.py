"""Runs once in the fork server, so that no process that a test starts has to import these modules again.

Tests of what a process imports by itself start a new interpreter.
"""

import gc
import os
from importlib import import_module

MODULES = [
    "baton.cli.main",
    "baton.cli.commands.worker",
    "baton.cli.commands.router",
    "baton.engine.models.transformers_backend.model",
    "pydantic.v1",  # FastAPI imports it when it builds a route
    "pytest",  # multiprocessing runs the parent's main script again in each child
    "tests.support.faults",
    "transformers.models.llama.configuration_llama",
    "transformers.tokenization_utils_tokenizers",
]
MEDIA_MODULES = ["av", "diffusers.pipelines.auto_pipeline", "transformers.models.auto.processing_auto"]

for name in MODULES + (MEDIA_MODULES if "PRELOAD_MEDIA" in os.environ else []):
    import_module(name)
gc.collect()
gc.freeze()  # otherwise each child's first garbage collection would copy the pages that it shares
