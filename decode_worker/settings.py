"""The decode role's settings."""

from dataclasses import dataclass
from typing import Annotated


@dataclass(frozen=True)
class DecodeSettings:
    """How far a decode worker lets prefill slow its streams."""

    mixed_step_ms: Annotated[
        float,
        "Target inter-token latency during a prefill on the decode worker itself, or on one that borrows its cores",
        1,
    ] = 60.0
