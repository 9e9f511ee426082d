"""The model spec, which says what a model's workers should serve, and the status, which says what one worker serves.

The registry keeps one `ModelSpec` for each model. Routers pass it on to the workers, and each worker reports the latest
that it has received. So the spec outlives a registry that loses its data, and reaches workers that cannot read the
registry.
"""

from collections.abc import Iterable
from typing import Literal

from msgspec import Struct

from baton.protocol.workers import Fingerprint, WorkerInfo
from baton.runtime.startup import StartupError

FIRST_VERSION = "default"
"""The version name of the weights that a worker was started with."""
MemoryTag = Literal["weights", "kv_cache"]


class WeightSource(Struct, frozen=True, omit_defaults=True):
    """Where a checkpoint or a LoRA adapter comes from: a folder, or a Hugging Face name."""

    path: str
    revision: str | None = None
    digest: str = ""
    """The digest of the content, or empty until a worker has checked it."""


def source_changed(source: WeightSource) -> StartupError:
    return StartupError(f"{source.path} no longer holds what it did when it was loaded; restore it, or load it anew")


class WeightVersion(Struct, frozen=True):
    """A version of a model's weights, as `/update_weights` has recorded it."""

    name: str
    source: WeightSource
    origins: tuple[str, ...]
    """The `WorkerInfo.origin` of each worker that was updated. A worker started with another model keeps that model."""

    def is_for(self, worker: WorkerInfo) -> bool:
        """Whether the worker should serve this version.

        A worker that was started from this version's own folder should, whatever it has found there.
        """
        has_content = worker.origin.partition(" ")[0] == self.source.digest
        return worker.origin in self.origins or has_content or worker.folder == self.source.path


class ModelSpec(Struct, frozen=True, tag="Orders", omit_defaults=True):
    """The desired state of a model's workers: their weights, their LoRA adapters and their released memory.

    The registry stores this, so its tag must not change, and any new field must be optional.
    """

    model: str
    number: int = 0
    """The spec's revision number, which grows with every change."""
    weights: WeightVersion | None = None
    adapters: dict[str, WeightSource | None] = {}
    """The LoRA adapters by name. None unloads an adapter that the workers were started with."""
    released: tuple[MemoryTag, ...] = ()
    origins: tuple[str, ...] = ()
    """The `WorkerInfo.origin` of each worker that the spec was written for.

    The spec does not apply to another model that is served under the same name.
    """

    def for_any(self, workers: Iterable[WorkerInfo]) -> "ModelSpec":
        """Returns this spec if it applies to any of the workers, and otherwise an empty spec with the same number."""
        if any(each.origin in self.origins or (self.weights and self.weights.is_for(each)) for each in workers):
            return self
        return ModelSpec(self.model, self.number)


class ModelStatus(Struct, frozen=True, omit_defaults=True):
    """The actual state of one worker's model, and how far the worker has come in applying the model spec."""

    fingerprint: Fingerprint
    version: str = FIRST_VERSION
    adapters: dict[str, str] = {}
    """The digest of each loaded LoRA adapter, by name."""
    released: tuple[MemoryTag, ...] = ()
    spec: ModelSpec | None = None
    """The latest model spec that the worker has received."""
    done: int = 0
    """The number of the latest spec that the worker has applied, or has failed to apply."""
    pausing: int = 0
    """The number of the current pause, or 0. In a pause, the worker empties and then changes its weights or memory."""
    problem: str | None = None
    """Why the worker could not apply the spec."""
