"""What keeps the cluster from serving, in sentences for its operator."""

from baton.protocol.workers import ROLES
from baton.router.cluster.worker_registry import SERVING_ROLES, WorkerRegistry


def cluster_problems(worker_registry: WorkerRegistry, recovery_timeout: float) -> list[str]:
    """Returns one sentence or two for each model that cannot be served now."""
    workers, problems = worker_registry.workers.values(), []
    served = {model.name: model for model in worker_registry.models()}
    names = {worker.info.model for worker in workers if worker.info.role in (*ROLES, "encode")}
    waiting = f"Requests wait for one for up to {recovery_timeout:g} s, and then fail."
    for name in sorted(names | served.keys()):
        if (model := served.get(name)) is None:
            problems.append(f"No decode worker is ready for {name}, so its requests are refused.")
        elif not model.decoders:
            role = "decode" if model.task == "generate" else "prefill"
            problems.append(f"No {role} worker is ready for {name}. {waiting}")
        elif model.spec.released:
            problems.append(f"The memory of {name} is released. Its requests wait for POST /resume_memory.")
        elif model.lacks_weights:
            problems.append(f"No worker can load the recorded weights of {name}. Restore or update them.")
    for pool in worker_registry.pools(*SERVING_ROLES):
        if not any(worker.state == "ready" for worker in pool.workers):
            problems.append(f"No {pool.role} worker is ready for {pool.name}. {waiting}")
    if not (problems or any(worker.connected for worker in workers)):
        problems.append("No worker is connected to this router, so every request is refused.")
    return problems
