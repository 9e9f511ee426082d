"""Keeps all the choices of one request, and all their attempts, on one version of the weights and of its adapter."""

from protocol.jobs import Job
from protocol.orders import FIRST_VERSION
from router.cluster.fleet import ServedModel
from router.cluster.link import Link
from router.errors import ApiError


class Edition:
    """It is free again whenever no attempt is running and no token has been taken."""

    def __init__(self, model: ServedModel, adapter_name: str | None, job: Job) -> None:
        """A job that names its weights goes on from tokens that those gave."""
        self.weights, self.adapter = job.weights, job.adapter
        self.version = model.orders.weights.name if model.orders.weights else FIRST_VERSION
        self._has_begun = False
        self.has_tokens = bool(job.weights)
        self._model = model
        self._adapter_name = adapter_name
        self._attempts = 0
        self._is_plain = not (job.sampling.beams or job.sampling.wants_insights)

    @property
    def is_fixed(self) -> bool:
        return self.has_tokens or self._attempts > 0

    def candidates(self) -> list[Link]:
        model = self._model
        if self.is_fixed:
            links = [link for link in model.links if link.info.fingerprint.weights == self.weights and link.has_weights]
        else:
            links = model.current_links()
            if self._adapter_name:
                self.adapter = model.adapters().get(self._adapter_name, self.adapter)
        if self.adapter:
            links = [link for link in links if self.adapter in link.serving.adapters.values()]
        return links if self._is_plain else [link for link in links if link.info.origin]

    def begin(self, link: Link) -> None:
        if not (self.is_fixed and self._has_begun):
            self.weights, self.version = link.info.fingerprint.weights, link.serving.version
        self._attempts, self._has_begun = self._attempts + 1, True

    def end(self) -> None:
        self._attempts -= 1

    def impasse(self) -> ApiError | None:
        """Why no worker, now or later, could take a job of this request."""
        model, name = self._model, self._adapter_name
        if not self.is_fixed and model.lacks_weights:
            return weights_unavailable()
        if self.has_tokens and (wanted := model.orders.weights) and wanted.source.digest != self.weights:
            decoders = (link for link in model.links if link.info.role == "decode")
            could_go_on = any(
                link.info.fingerprint.weights == self.weights and not link.is_leaving for link in decoders
            )
            if not could_go_on and any(wanted.is_for(link.info) for link in model.links):
                return weights_changed()
        if name and model.links and not any(self.adapter in link.serving.adapters.values() for link in model.links):
            if self.has_tokens and model.adapters().get(name) != self.adapter:
                return weights_changed()
            if name not in model.adapters():
                return ApiError(404, f"The adapter {name!r} has been unloaded.", param="model", code="model_not_found")
            if all(link.serving.problem and link.serving.done == model.orders.number for link in model.links):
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
