"""The decode role's settings."""

from dataclasses import dataclass
from typing import Annotated


@dataclass(frozen=True)
class DecodeSettings:
    mixed_step_ms: Annotated[
        float, "How long a decode worker's step should take when it also reads a prompt while others stream", 1
    ] = 60.0
