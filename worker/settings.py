"""The settings that all worker roles share."""

from dataclasses import dataclass
from typing import Annotated


@dataclass(frozen=True)
class WorkerSettings:
    served_model_name: Annotated[str | None, "The model's name in the API; by default MODEL as given"] = None
    ticket_timeout: Annotated[float, "Seconds for which blocks stay reserved while no KV arrives for them", 0.1] = 120.0
