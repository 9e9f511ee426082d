"""What a model's workers should serve, and what one of them does serve.

The registry keeps one `ModelSpec` for each model. Routers pass it on to the workers, and each worker repeats the latest
that it has heard. So the orders outlive a registry that loses its data, and reach workers that cannot read it.
"""

from collections.abc import Iterable
from typing import Literal

from msgspec import Struct

from baton.protocol.workers import Fingerprint, WorkerInfo
from baton.runtime.startup import StartupError

FIRST_VERSION = "default"
"""Of the weights that a worker was started with."""
MemoryTag = Literal["weights", "kv_cache"]


class WeightSource(Struct, frozen=True, omit_defaults=True):
    """A checkpoint or an adapter: a folder, or a Hugging Face name."""

    path: str
    revision: str | None = None
    digest: str = ""
    """Of its content, once a worker has checked it."""


def source_changed(source: WeightSource) -> StartupError:
    return StartupError(f"{source.path} no longer holds what it did when it was loaded; restore it, or load it anew")


class WeightVersion(Struct, frozen=True):
    name: str
    source: WeightSource
    origins: tuple[str, ...]
    """Of the workers that it was given to. One that is started with another model keeps that."""

    def is_for(self, worker: WorkerInfo) -> bool:
        """One that is started from this version's own folder is meant to serve it, whatever it has found there."""
        has_content = worker.origin.partition(" ")[0] == self.source.digest
        return worker.origin in self.origins or has_content or worker.folder == self.source.path


class ModelSpec(Struct, frozen=True, tag="Orders", omit_defaults=True):
    """The registry stores this, so its tag must not change, and any new field must be optional."""

    model: str
    number: int = 0
    """Grows with every change."""
    weights: WeightVersion | None = None
    adapters: dict[str, WeightSource | None] = {}
    """None takes away one that workers were started with."""
    released: tuple[MemoryTag, ...] = ()
    origins: tuple[str, ...] = ()
    """Of the workers that they were given to. Another model under the same name starts with a clean slate."""

    def for_any(self, workers: Iterable[WorkerInfo]) -> "ModelSpec":
        if any(each.origin in self.origins or (self.weights and self.weights.is_for(each)) for each in workers):
            return self
        return ModelSpec(self.model, self.number)


class ModelStatus(Struct, frozen=True, omit_defaults=True):
    fingerprint: Fingerprint
    version: str = FIRST_VERSION
    adapters: dict[str, str] = {}
    """The digest of each."""
    released: tuple[MemoryTag, ...] = ()
    spec: ModelSpec | None = None
    done: int = 0
    """The number of the latest orders that it has carried out, or has failed to."""
    pausing: int = 0
    """The number of its pause, while it waits to be empty and then changes its weights or memory."""
    problem: str | None = None
