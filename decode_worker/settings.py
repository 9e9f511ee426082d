"""The decode role's settings."""

from dataclasses import dataclass
from typing import Annotated


@dataclass(frozen=True)
class DecodeSettings:
    mixed_step_ms: Annotated[
        float,
        "The gap that streams accept while a prompt is read, by their own worker or by one that borrows its cores",
        1,
    ] = 60.0
