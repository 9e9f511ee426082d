"""The settings that several packages share."""

from dataclasses import dataclass, field
from typing import Annotated

from baton.runtime.startup import StartupError

MIN_SECRET_LENGTH = 16


def named_paths(flag: str, entries: tuple[str, ...]) -> dict[str, str]:
    """Parses a flag's `name=path` entries."""
    paths = {name: path for name, _, path in (entry.partition("=") for entry in entries)}
    if len(paths) < len(entries) or not all([*paths, *paths.values()]):
        raise StartupError(f"{flag} takes entries like name=path, each with a name of its own")
    return paths


@dataclass(frozen=True)
class ClusterSettings:
    """The settings that all processes of a cluster have."""

    cluster_secret: Annotated[
        str | None, "Authenticates and encrypts the sockets between processes; needed beyond loopback"
    ] = field(default=None, repr=False)
    drain_timeout: Annotated[float, "Seconds that a process may take to finish its work after SIGTERM", 0] = 300.0

    def __post_init__(self) -> None:
        if self.cluster_secret is not None and len(self.cluster_secret.strip()) < MIN_SECRET_LENGTH:
            raise StartupError(
                f"--cluster-secret must have at least {MIN_SECRET_LENGTH} characters; try `openssl rand -hex 32`"
            )


@dataclass(frozen=True)
class Targets:
    """The latency objectives (SLOs) that the planner aims for and the benchmarks check."""

    ttft_target: Annotated[float | None, "The longest time to first token (TTFT), in seconds", 1e-4, 1e6] = None
    itl_target: Annotated[
        float | None, "The longest inter-token latency (ITL) within a request, in seconds", 1e-4, 1e6
    ] = None

    @property
    def are_set(self) -> bool:
        return bool(self.ttft_target or self.itl_target)

    def for_planning(self) -> "Targets":
        """Returns the targets, after checking that at least one is set."""
        if not self.are_set:
            raise StartupError("the planner needs something to aim for; give --ttft-target, --itl-target or both")
        return self
