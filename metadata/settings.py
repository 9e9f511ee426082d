"""Where a cluster keeps its membership."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from protocol.startup import StartupError


def default_state_dir(name: str = "default") -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "baton" / name


@dataclass(frozen=True)
class MetadataSettings:
    state_dir: Annotated[
        str | None,
        "Folder through which the processes on one machine find each other; by default ~/.local/state/baton/default",
    ] = None

    def folder(self, name: str = "") -> Path:
        """The state directory, or a folder in it, made if need be."""
        root = Path(self.state_dir).expanduser().absolute() if self.state_dir else default_state_dir()
        try:
            root.mkdir(mode=0o700, parents=True, exist_ok=True)
            (root / name).mkdir(exist_ok=True)
        except OSError as error:
            raise StartupError(f"cannot make {root / name} ({error.strerror}); choose another --state-dir") from None
        if not os.access(root / name, os.W_OK):
            raise StartupError(f"cannot write to {root / name}; choose another --state-dir")
        return root / name
