"""Downloads a model's weights, but only once its small files have shown that a worker could run it."""

import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from baton.engine.checkpoint.files import fetch, has_weights
from baton.engine.settings import EngineSettings
from baton.runtime.flags import as_variables
from baton.runtime.startup import StartupError


def fetch_checked(
    model: str, settings: EngineSettings, check: Callable[[Path, EngineSettings], None], small_files: Path | None = None
) -> Path:
    """`small_files` is the model's folder, if all but its weights have been fetched already."""
    if not os.path.isdir(os.path.expanduser(model)):  # noqa: PTH111, PTH112 (pathlib's raise for odd names)
        folder = small_files or fetch(model, settings.revision, weights=False, code=settings.trust_remote_code)
        if not has_weights(folder):
            check(folder, settings)
    return fetch(model, settings.revision, code=settings.trust_remote_code)


def check_in_child(folder: Path, settings: EngineSettings) -> None:
    """Runs `baton inspect --check`, so that this process does not load torch."""
    command = [sys.executable, "-P", "-m", "baton", "inspect", str(folder.absolute()), "--check"]
    result = subprocess.run(
        command, env=os.environ | as_variables(settings), capture_output=True, text=True, check=False
    )
    if result.returncode:
        last_line = (result.stderr.strip().splitlines() or ["the check of the model ended with no message"])[-1]
        raise StartupError(last_line.removeprefix("baton: "))
