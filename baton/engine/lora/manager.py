"""Keeps track of the LoRA adapters that an engine has loaded."""

from typing import Any

import torch

from baton.engine.checkpoint.files import pin_source
from baton.engine.distributed.tp_group import ChangeAdapter, TPGroup
from baton.engine.kernels.interface import Backend
from baton.engine.lora.adapter import LoRAAdapter, fetch_adapter, read_adapter
from baton.engine.models.interface import LoRATarget
from baton.protocol.model_spec import WeightSource
from baton.runtime.startup import StartupError


class LoRAManager:
    """Reads, adds and removes LoRA adapters. They stay loaded when the base weights are swapped or released.

    The methods block, and raise `StartupError` with the reason. `read` and `check` may run on another thread while
    steps go on. `add` and `remove` must be called between two steps, and every tensor-parallel rank repeats them.
    """

    def __init__(self, kernels: Backend[Any, Any], tp_group: TPGroup, dtype: torch.dtype, takes_images: bool) -> None:
        self.adapters: dict[str, object] = {}
        """The loaded adapters by their digests, in the form that the kernel back end has prepared."""
        self.kernels = kernels
        """The executor's current kernel back end."""
        self.targets: dict[str, LoRATarget] = {}
        """The projections that an adapter may change, by module name. The executor sets them as it loads the model."""
        self._tp_group = tp_group
        self._dtype = dtype
        self._takes_images = takes_images

    def read(self, source: WeightSource) -> LoRAAdapter:
        """Reads this rank's shard of an adapter, and downloads the adapter first if it is not local."""
        return read_adapter(fetch_adapter(source.path, source.revision), self.targets, self._dtype, self._takes_images)

    def check(self, source: WeightSource) -> WeightSource:
        """Checks that an adapter fits the model, and returns its source with its digest."""
        adapter = self.read(source)
        return pin_source(source, adapter.folder, adapter.digest)

    def add(self, adapter: LoRAAdapter) -> None:
        self._tp_group.control.send(ChangeAdapter(adapter.digest, str(adapter.folder.absolute())))
        self.adapters[adapter.digest] = self.kernels.adapter(adapter.sites)

    def remove(self, digest: str) -> None:
        self._tp_group.control.send(ChangeAdapter(digest, None))
        del self.adapters[digest]

    def follow(self, command: ChangeAdapter) -> None:
        """Repeats the leader's `add` or `remove` on a follower rank."""
        if command.folder is None:
            del self.adapters[command.digest]
            return
        adapter = self.read(WeightSource(command.folder))
        if adapter.digest != command.digest:
            raise StartupError(f"the adapter in {command.folder} changed while the ranks were reading it")
        self.adapters[adapter.digest] = self.kernels.adapter(adapter.sites)
