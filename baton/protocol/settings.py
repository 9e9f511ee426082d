"""The settings that several packages share."""

from dataclasses import dataclass, field
from typing import Annotated

from baton.runtime.startup import StartupError

SHORTEST_SECRET = 16


def named_paths(flag: str, entries: tuple[str, ...]) -> dict[str, str]:
    paths = {name: path for name, _, path in (entry.partition("=") for entry in entries)}
    if len(paths) < len(entries) or not all([*paths, *paths.values()]):
        raise StartupError(f"{flag} takes entries like name=path, each with a name of its own")
    return paths


@dataclass(frozen=True)
class ClusterSettings:
    cluster_secret: Annotated[
        str | None, "Authenticates and encrypts the sockets between processes; needed beyond loopback"
    ] = field(default=None, repr=False)
    drain_timeout: Annotated[float, "Seconds that a process may take to finish its work after SIGTERM", 0] = 300.0

    def __post_init__(self) -> None:
        if self.cluster_secret is not None and len(self.cluster_secret.strip()) < SHORTEST_SECRET:
            raise StartupError(
                f"--cluster-secret must have at least {SHORTEST_SECRET} characters; try `openssl rand -hex 32`"
            )


@dataclass(frozen=True)
class Targets:
    ttft_target: Annotated[float | None, "Most seconds to a request's first token", 1e-4, 1e6] = None
    itl_target: Annotated[float | None, "Most seconds for any gap between its tokens", 1e-4, 1e6] = None

    @property
    def are_set(self) -> bool:
        return bool(self.ttft_target or self.itl_target)

    def for_planning(self) -> "Targets":
        if not self.are_set:
            raise StartupError("the planner needs something to aim for; give --ttft-target, --itl-target or both")
        return self
