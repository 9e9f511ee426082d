"""The settings that every process has."""

from dataclasses import dataclass
from typing import Annotated, Literal


@dataclass(frozen=True)
class LogSettings:
    log_level: Annotated[Literal["debug", "info", "warning", "error"], "The least severe messages to print"] = "info"
    log_format: Annotated[Literal["text", "json"], "json has an object a line, and a line for each request"] = "text"
