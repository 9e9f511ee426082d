"""The router's settings."""

from dataclasses import dataclass
from typing import Annotated, Literal


@dataclass(frozen=True)
class RouterSettings:
    host: Annotated[str, "Address that HTTP listens on"] = "127.0.0.1"
    port: Annotated[int, "Port that HTTP listens on; 0 takes a free one", 0, 65535] = 8000
    split: Annotated[Literal["auto", "always"], "auto lets a decode worker prefill a short uncached prompt itself"] = (
        "auto"
    )
    local_prefill_tokens: Annotated[int, "With --split auto, the most uncached tokens that count as short", 0] = 64
    min_workers: Annotated[int, "/health first passes once this many workers have joined", 1] = 1
    max_queue_size: Annotated[int, "Most jobs that wait for a worker; beyond it, 429", 0] = 2048
    queue_timeout: Annotated[float, "Seconds that a job may wait for a busy worker; then 429", 0] = 300.0
    recovery_timeout: Annotated[float, "Seconds that a job may wait for a lost worker's replacement", 0] = 120.0
