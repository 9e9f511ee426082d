"""The router's settings."""

import re
from dataclasses import dataclass, field
from typing import Annotated, Literal

from baton.runtime.startup import StartupError

SHARED_FOLDER = "PROMETHEUS_MULTIPROC_DIR"
"""The environment variable that names the folder in which routers that share a port keep their metrics."""


@dataclass(frozen=True)
class RouterSettings:
    """How a router places, queues and recovers requests."""

    split: Annotated[Literal["auto", "always"], "auto lets a decode worker prefill a short uncached prompt itself"] = (
        "auto"
    )
    local_prefill_tokens: Annotated[
        int | None,
        "With --split auto, the most uncached tokens that count as short; by default measured costs decide",
        0,
    ] = None
    min_workers: Annotated[int, "/health first passes once this many workers have joined", 1] = 1
    min_workers_model: Annotated[str | None, "Of prefill and decode workers, only this model's count for that"] = None
    max_queue_size: Annotated[int, "Most requests that wait for a worker; beyond it, 429", 0] = 2048
    queue_timeout: Annotated[float, "Seconds that a request may wait for a busy worker; then 429", 0] = 300.0
    tenant_memory_mib: Annotated[int, "Memory that one tenant's large requests may hold; more of them wait", 1] = 512
    client_timeout: Annotated[float, "Seconds for which a client may stall in sending or reading", 0.1] = 60.0
    share_prefix_cache: Annotated[bool, "Let tenants share cached prefixes, and so learn of each other's prompts"] = (
        False
    )
    disable_prefix_caching: Annotated[bool, "Let no request use a prefix that another has cached"] = False
    sampling_seed: Annotated[
        int | None, "Seeds the router's choice of a seed for requests that have none, so that a run can be repeated"
    ] = None
    higher_priority_first: Annotated[bool, "Serve the highest `priority` first, as SGLang does"] = False
    stream_keep_alive: Annotated[float, "Seconds between SSE keep-alive comments on a stream that is silent", 0.01] = (
        10.0
    )
    trust_request_chat_template: Annotated[bool, "Let a request bring its own chat template"] = False
    recovery_timeout: Annotated[float, "Seconds that a job may wait for a lost worker's replacement", 0] = 120.0
    max_failures: Annotated[int, "A request fails after this many lost attempts in a row with no new token", 1] = 4

    @property
    def local_tokens(self) -> int | Literal["by cost"]:
        if self.split == "always":
            return 0
        return "by cost" if self.local_prefill_tokens is None else self.local_prefill_tokens


@dataclass(frozen=True)
class HttpSettings:
    """The router's HTTP server."""

    host: Annotated[str, "Address that HTTP listens on; * is all, both IPv4 and IPv6"] = "127.0.0.1"
    port: Annotated[int, "Port that HTTP listens on; 0 takes a free one", 0, 65535] = 8000
    router_processes: Annotated[
        int, "Routers that share the port; on GPUs, `baton serve` starts one more than there are GPUs that decode", 1
    ] = 1
    timeout_keep_alive: Annotated[int, "Seconds to keep an idle connection; stay above the load balancer's", 1] = 75
    ssl_certfile: Annotated[str | None, "Certificate chain, to serve HTTPS"] = None
    ssl_keyfile: Annotated[str | None, "Private key of --ssl-certfile, unless it is in the same file"] = None
    ssl_ca_certs: Annotated[
        str | None, "CA certificates; with them, every client must present a certificate that one has signed"
    ] = None
    allowed_origins: Annotated[tuple[str, ...], "Web origins that may call the API (CORS); * for all"] = ()

    def __post_init__(self) -> None:
        if (self.ssl_keyfile or self.ssl_ca_certs) and not self.ssl_certfile:
            raise StartupError("--ssl-keyfile and --ssl-ca-certs need --ssl-certfile; give it too")


@dataclass(frozen=True)
class AccessSettings:
    """API keys, and the limits that go with them."""

    api_key: Annotated[tuple[str, ...], "API keys that may use the models"] = field(default=(), repr=False)
    api_key_file: Annotated[str | None, "A file of more API keys, read again when it changes"] = None
    admin_key: Annotated[
        str | None, "The key for /cluster and the other admin routes; it is needed once there is any API key"
    ] = field(default=None, repr=False)
    max_requests_per_key: Annotated[int | None, "Most requests at once for each tenant, over all routers", 1] = None


@dataclass(frozen=True)
class TelemetrySettings:
    """Metric labels and tracing."""

    metric_labels: Annotated[tuple[str, ...], "Labels that clients may put on metrics, with `x-custom-labels`"] = ()
    otlp_traces_endpoint: Annotated[str | None, "Where to send OpenTelemetry spans, as OTLP over HTTP"] = None

    def __post_init__(self) -> None:
        for name in self.metric_labels:
            is_taken = name in ("model", "status", "le", "quantile") or self.metric_labels.count(name) > 1
            if is_taken or not re.fullmatch(r"[a-zA-Z][a-zA-Z0-9_]*", name):
                raise StartupError(f"--metric-labels cannot have {name!r}; use a new name of letters, digits and _")
        if self.otlp_traces_endpoint and not re.match(r"https?://[^/]", self.otlp_traces_endpoint):
            raise StartupError("--otlp-traces-endpoint is not like http://collector:4318; correct it")


@dataclass(frozen=True)
class RouterMediaSettings:
    """Where a router may fetch media from, and where it keeps generated images and videos."""

    allowed_media_domains: Annotated[
        tuple[str, ...], "Where requests' media may be fetched from, as host, host:port or *.domain; by default nowhere"
    ] = ()
    limit_mm_per_prompt: Annotated[tuple[str, ...], "Most files in a request, as image=N, video=N or audio=N"] = ()
    media_fetch_timeout: Annotated[float, "Seconds that fetching one media URL may take", 0.01] = 10.0
    media_store: Annotated[
        str | None, "An fsspec URL that all routers share, for images and videos; by default in the state directory"
    ] = field(default=None, repr=False)
    media_ttl: Annotated[float, "Seconds for which generated images, videos and video jobs are kept", 1, 1e9] = 86400.0

    @property
    def attachment_limits(self) -> dict[str, int]:
        return {kind: int(count) for kind, _, count in (entry.partition("=") for entry in self.limit_mm_per_prompt)}

    def __post_init__(self) -> None:
        for entry in self.limit_mm_per_prompt:
            if not re.fullmatch(r"(image|video|audio)=[0-9]{1,9}", entry):
                raise StartupError(f"--limit-mm-per-prompt has {entry!r}; write image=N, video=N or audio=N")
        for entry in self.allowed_media_domains:
            if not re.fullmatch(r"((\*\.)?[A-Za-z0-9_.-]+|\[[0-9a-fA-F:]+])(:\d{1,5})?", entry):
                raise StartupError(f"--allowed-media-domains has {entry!r}; write host, host:port or *.domain")
