"""The routes for whoever runs the cluster."""

import asyncio
import time
from dataclasses import asdict
from typing import Annotated

from fastapi import APIRouter, Depends, Query, Request
from fastapi.responses import Response
from msgspec import structs
from prometheus_client import generate_latest

from protocol.jobs import Job, Sampling
from protocol.messages import Flip
from protocol.probes import METRICS_PATHS, METRICS_TYPE
from protocol.worker_metrics import worker_figures
from protocol.workers import ROLES, RoleName
from router.answer import Answer, Plan
from router.api.bodies import Json
from router.api.insight import add_insight
from router.api.openapi import Documentation
from router.api.page import add_page
from router.api.weights import add_weights
from router.cluster.edition import weights_unavailable
from router.cluster.fleet import REPLY_SECONDS, ServedModel
from router.cluster.link import Link
from router.cluster.transfer_probe import time_transfer
from router.errors import ApiError
from router.state import Router
from router.telemetry.load import ClusterLoad
from router.telemetry.trail import Trail
from router.text.formats import FORMATS, THINKINGS
from router.text.pipeline import TextOptions

PROBE_SECONDS = 20.0
_FIRST = -(2**64)


def operations(router: Router, version: str, docs: Documentation) -> APIRouter:
    routes, probe = APIRouter(), _Probe(router)
    flipping: list[Link] = []  # a worker's own report of that comes a moment later

    @routes.get("/live")
    async def live() -> Json:
        return {"status": "ok"}

    @routes.get("/ready")
    async def ready() -> Json:
        """For a load balancer. A router that has no workers stays in, to queue requests and to say what is wrong."""
        if not router.fleet.has_settled:
            raise ApiError(503, "The router is still meeting its workers; try again shortly.", code="no_workers")
        return {"status": "ok"}

    @routes.get("/health")
    async def health() -> Json:
        if not router.healthy:
            if any(model.orders.released for model in router.fleet.models()):
                raise ApiError(503, "The workers' memory is released; POST /resume_memory.", code="memory_released")
            if any(model.lacks_weights for model in router.fleet.models()):
                raise weights_unavailable()
            raise ApiError(503, "The workers are not ready; try again shortly.", code="no_workers")
        return {"status": "ok"}

    @routes.get("/health_generate")
    async def health_generate() -> Json:
        """Has every model generate two tokens."""
        await health()
        await probe.run()
        return {"status": "ok"}

    @routes.get("/version")
    async def release() -> Json:
        return {"version": version}

    async def metrics(request: Request) -> Response:
        """The series that name API keys are only for the admin key."""
        shows_keys = router.access.is_open or router.access.admin_refusal(request) is None
        shown = router.metrics.registry if shows_keys else router.metrics.without_keys()
        return Response(generate_latest(shown), media_type=METRICS_TYPE)

    for path in METRICS_PATHS:
        routes.get(path, response_class=Response)(metrics)

    @routes.get("/metrics/load", response_class=Response)
    async def load_metrics() -> Response:
        """Only the three gauges that a gateway reads, which it does many times a second."""
        return Response(generate_latest(router.metrics.load_registry), media_type=METRICS_TYPE)

    @routes.get("/load")
    async def load() -> Json:
        figures = ClusterLoad.of(router.fleet, router.dispatcher)
        return {"server_load": figures.waiting + figures.running, **figures._asdict()}

    async def admin_only(request: Request) -> None:
        router.access.require_admin(request)

    # Every route that changes the cluster or shows other users' requests belongs on this one.
    admin = APIRouter(dependencies=[Depends(admin_only)])

    @admin.get("/cluster")
    async def cluster() -> Json:
        workers = [
            {
                **{field: getattr(link.info, field) for field in ("id", "role", "model", "host", "pid", "kernels")},
                "pool": link.pool,
                "state": router.fleet.state_of(link),
                "weight_version": link.serving.version,
                "adapters": list(link.serving.adapters),
                "problem": link.serving.problem,
                "warnings": link.load.warnings,
                "clock_offset": link.clock_offset,
                **worker_figures(link.load),
            }
            for link in router.fleet.links.values()
        ]
        return {"workers": workers, "queued": router.dispatcher.waiting}

    @admin.post("/flip")
    async def flip(worker: str, role: RoleName, timeout: Annotated[float, Query(gt=0, le=3600)] = 60.0) -> Json:
        """Turns a worker into the other role, with its weights and cache. It answers once that is done."""
        link, began = router.fleet.worker(worker), time.monotonic()
        peers = (other for other in router.fleet.links.values() if other.info.model == link.info.model)
        decoders = [other for other in peers if other.info.role == "decode" and other.state == "ready"]
        if not link.info.keeps_records:
            refusal: str | None = "it runs a release that cannot" if link.pool in ROLES else "it is a media worker"
        elif role == "prefill" and link in decoders and set(decoders) <= {link, *flipping}:
            refusal = "it is its model's last decode worker"
        else:
            flipping.append(link)
            try:
                reply = await link.ask(Flip(role, timeout), timeout + REPLY_SECONDS)
            finally:
                flipping.remove(link)
            refusal = reply.refusal if reply else "it was lost"
        if refusal:
            raise ApiError(409, f"The worker has not become a {role} worker: {refusal}.", code="flip_refused")
        return {"worker": worker, "role": role, "seconds": time.monotonic() - began}

    @admin.post("/transfer_probe")
    async def transfer_probe(prefill: str, decode: str, tokens: Annotated[int, Query(ge=1)] = 4096) -> Json:
        """Times the transfer of KV between two workers, given by id."""

        def worker(role: str, worker_id: str) -> Link:
            if (link := router.fleet.links.get(worker_id)) and link.info.role == role and link.takes_jobs:
                return link
            raise ApiError(404, f"No {role} worker with that id is ready; see /cluster.", param=role)

        return (await time_transfer(worker("prefill", prefill), worker("decode", decode), tokens))._asdict()

    @admin.get("/server_info")
    async def server_info() -> Json:
        return {
            "version": version,
            "router": asdict(router.settings),
            "models": list(map(_facts, router.fleet.models())),
        }

    add_insight(admin, router)
    add_weights(admin, router, docs)
    add_page(routes)
    routes.include_router(admin)
    return routes


def _facts(model: ServedModel) -> Json:
    assert model.text
    assets, template = model.text.assets, model.text.tool_template
    return {
        "id": model.name,
        "max_model_len": model.max_model_len,
        "defaults": {
            name: getattr(assets, name) for name in ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
        },
        "tool_call_parser": next(name for name, form in FORMATS.items() if form is template.format),
        "template_shows_tools": template.shows_tools,
        "reasoning_parser": next((name for name, each in THINKINGS.items() if each is template.thinking), None),
        "logits_processors": assets.logits_processors,
        "fingerprints": [structs.asdict(each) for each in {link.info.fingerprint for link in model.links}],
    }


class _Probe:
    """It needs no key, so all who ask at one time share one."""

    def __init__(self, router: Router) -> None:
        self._router = router
        self._running: asyncio.Task[ApiError | None] | None = None

    async def run(self) -> None:
        if self._running is None or self._running.done():
            self._running = asyncio.create_task(self._generate())
        if error := await asyncio.shield(self._running):
            raise ApiError(503, f"The test request failed: {error.message}", code="no_workers")

    async def _generate(self) -> ApiError | None:
        router = self._router
        for model in router.fleet.models():
            assert model.text
            plan = Plan(model, model.text, [Job("", [0], Sampling(0, 2))], TextOptions(), _FIRST, None, None, _FIRST)
            unrecorded = Trail("", router.recorder.labels.unset, lambda _trail: None)
            answer = Answer(plan, router.dispatcher, router.metrics, unrecorded)
            try:
                await asyncio.wait_for(answer.collect(), PROBE_SECONDS)
            except TimeoutError:
                return ApiError(503, f"{model.name} gave no answer in {PROBE_SECONDS:g} s.")
            except ApiError as error:
                return error
            finally:
                answer.close()
        return None
