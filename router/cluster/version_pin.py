"""Keeps all the choices of one request, and all their attempts, on one version of the weights and of its adapter."""

from baton.protocol.jobs import Job
from baton.protocol.model_spec import FIRST_VERSION
from baton.router.cluster.worker_handle import WorkerHandle
from baton.router.cluster.worker_registry import ServedModel
from baton.router.errors import ApiError


class WeightVersionPin:
    """The version is fixed while any attempt runs, and for good once a token has been received."""

    def __init__(self, model: ServedModel, adapter_name: str | None, job: Job) -> None:
        """If `job` names its weights, it resumes from tokens that they generated, so the version is already fixed."""
        self.weights, self.adapter = job.weights, job.adapter
        self.version = model.spec.weights.name if model.spec.weights else FIRST_VERSION
        self._has_begun = False
        self.has_tokens = bool(job.weights)
        self._model = model
        self._adapter_name = adapter_name
        self._attempts = 0

    @property
    def is_fixed(self) -> bool:
        return self.has_tokens or self._attempts > 0

    def candidates(self) -> list[WorkerHandle]:
        """Returns the workers that have the right weights and adapter for a job of this request."""
        model = self._model
        if self.is_fixed:
            workers = [
                worker
                for worker in model.workers
                if worker.info.fingerprint.weights == self.weights and worker.has_weights
            ]
        else:
            workers = model.current_workers()
            if self._adapter_name:
                self.adapter = model.adapters().get(self._adapter_name, self.adapter)
        if self.adapter:
            workers = [worker for worker in workers if self.adapter in worker.status.adapters.values()]
        return workers

    def begin(self, worker: WorkerHandle) -> None:
        if not (self.is_fixed and self._has_begun):
            self.weights, self.version = worker.info.fingerprint.weights, worker.status.version
        self._attempts, self._has_begun = self._attempts + 1, True

    def end(self) -> None:
        self._attempts -= 1

    def unservable(self) -> ApiError | None:
        """Returns an error if no worker, now or later, could take a job of this request."""
        model, name = self._model, self._adapter_name
        if not self.is_fixed and model.lacks_weights:
            return weights_unavailable()
        if self.has_tokens and (wanted := model.spec.weights) and wanted.source.digest != self.weights:
            decoders = (worker for worker in model.workers if worker.info.ends_jobs)
            could_go_on = any(
                worker.info.fingerprint.weights == self.weights and not worker.is_leaving for worker in decoders
            )
            if not could_go_on and any(wanted.is_for(worker.info) for worker in model.workers):
                return weights_changed()
        if (
            name
            and model.workers
            and not any(self.adapter in worker.status.adapters.values() for worker in model.workers)
        ):
            if self.has_tokens and model.adapters().get(name) != self.adapter:
                return weights_changed()
            if name not in model.adapters():
                return ApiError(404, f"The adapter {name!r} has been unloaded.", param="model", code="model_not_found")
            if all(worker.status.problem and worker.status.done == model.spec.number for worker in model.workers):
                return ApiError(503, f"No worker could load the adapter {name!r}; see /cluster.", code="no_workers")
        return None


def weights_unavailable() -> ApiError:
    message = (
        "No worker can load the model's recorded weights; see /cluster, then restore them or POST /update_weights."
    )
    return ApiError(503, message, code="weights_unavailable")


def weights_changed() -> ApiError:
    message = "No worker has the weights that began this answer any more; send the request again."
    return ApiError(503, message, code="weights_changed")
