"""The settings that every process has."""

from dataclasses import dataclass
from typing import Annotated, Literal


@dataclass(frozen=True)
class LogSettings:
    """The level and the format of a process's log."""

    log_level: Annotated[Literal["debug", "info", "warning", "error"], "The least severe messages to print"] = "info"
    log_format: Annotated[Literal["text", "json"], "json writes one object on each line, and logs every request"] = (
        "text"
    )
