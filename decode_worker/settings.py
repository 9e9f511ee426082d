"""The decode role's settings."""

from dataclasses import dataclass
from typing import Annotated


@dataclass(frozen=True)
class DecodeSettings:
    """How far a decode worker lets prefill slow its streams."""

    mixed_step_ms: Annotated[
        float | None,
        "Target inter-token latency during a prefill on the decode worker itself, or on one that borrows its cores; "
        "by default 60, but a step that also prefills may always take twice as long as one that only decodes",
        1,
    ] = None
