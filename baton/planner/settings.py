"""The planner's settings."""

import re
from dataclasses import dataclass, field
from typing import Annotated

from baton.protocol.workers import ROLES, RoleName
from baton.runtime.startup import StartupError

DEFAULT_MAX_WORKERS = 8


@dataclass(frozen=True)
class PlannerSettings:
    min_prefill: Annotated[int | None, "Fewest prefill workers; by default 1", 0] = None
    max_prefill: Annotated[int | None, "Most prefill workers; 0 serves without a split", 0] = None
    min_decode: Annotated[int, "Fewest decode workers", 1] = 1
    max_decode: Annotated[int | None, "Most decode workers", 1] = None
    max_workers: Annotated[
        int | None,
        "Most workers in both pools together; by default the sum of those, "
        f"plus {DEFAULT_MAX_WORKERS} unless both are given",
        1,
    ] = None
    worker_start_seconds: Annotated[float, "How long a new worker takes; rising load is forecast that far", 0, 1e5] = (
        60.0
    )
    load_window: Annotated[float, "Seconds over which load is averaged; the planner looks 12 times in each", 1, 1e5] = (
        60.0
    )
    scale_up_cooldown: Annotated[float, "Seconds between two times that a pool grows", 0, 1e6] = 15.0
    scale_down_cooldown: Annotated[float, "Seconds for which a pool must have been too large to shrink", 0, 1e6] = 90.0
    disable_flips: Annotated[bool, "Never turn a worker from one role into the other"] = False
    dry_run: Annotated[bool, "Log each decision, and change nothing"] = False

    def __post_init__(self) -> None:
        for role in ROLES:
            fewest, most = self.bounds(role)
            if most < fewest and getattr(self, f"max_{role}") is not None:
                raise StartupError(f"--max-{role} is {most}, below --min-{role} of {fewest}; change one")
        if (floor := self.bounds("prefill")[0] + self.min_decode) > self.max_total:
            raise StartupError(f"--min-prefill and --min-decode come to {floor}; raise --max-workers to that")

    @property
    def interval(self) -> float:
        return self.load_window / 12

    @property
    def max_total(self) -> int:
        """The most workers in both pools together: `--max-workers`, or its default."""
        given = [most for most in (self.max_prefill, self.max_decode) if most is not None]
        return self.max_workers or sum(given) + (DEFAULT_MAX_WORKERS if len(given) < 2 else 0)

    def bounds(self, role: RoleName) -> tuple[int, int]:
        fewest, most = (self.min_prefill, self.max_prefill) if role == "prefill" else (self.min_decode, self.max_decode)
        if fewest is None:
            fewest = 0 if most == 0 else 1
        return fewest, self.max_total if most is None else most


@dataclass(frozen=True)
class ActionSettings:
    served_model_name: Annotated[str | None, "The model whose pools to size; needed if the cluster has several"] = None
    kubernetes: Annotated[tuple[RoleName, ...], "The pools whose Deployments the planner scales itself"] = ()
    prefill_deployment: Annotated[str | None, "The prefill pool's Deployment; also a label on its metrics"] = None
    decode_deployment: Annotated[str | None, "The same for the decode pool"] = None
    kubernetes_url: Annotated[str | None, "The API server; by default the pod's own"] = None
    kubernetes_credentials: Annotated[str, "The folder with a service account's token, ca.crt and namespace"] = (
        "/var/run/secrets/kubernetes.io/serviceaccount"
    )
    webhook: Annotated[str | None, "A URL that gets a POST for each change of size"] = field(default=None, repr=False)
    webhook_key: Annotated[str | None, "Sent to it as a bearer token"] = field(default=None, repr=False)
    bind_host: Annotated[str, "The address on which --health-port listens"] = "127.0.0.1"
    health_port: Annotated[int | None, "Port on which to answer GET /live and /metrics over HTTP", 1, 65535] = None

    def __post_init__(self) -> None:
        for role in self.kubernetes:
            if not re.fullmatch(r"[a-z0-9][a-z0-9.-]*", self.deployment(role)):
                raise StartupError(f"--kubernetes {role} needs a Deployment's name; give --{role}-deployment")
        if self.webhook and self.kubernetes:
            raise StartupError("--webhook and --kubernetes would both scale the pools; give one of them")
        if self.webhook and not re.match(r"https?://[^/]", self.webhook):
            raise StartupError("--webhook is not like https://host/path; correct it")

    def deployment(self, role: RoleName) -> str:
        return (self.prefill_deployment if role == "prefill" else self.decode_deployment) or ""
