"""The routes for whoever runs the cluster."""

import asyncio
import time
from dataclasses import asdict
from typing import Annotated

from fastapi import APIRouter, Depends, Query, Request
from fastapi.responses import Response
from msgspec import structs
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from protocol.jobs import Job, Sampling
from router.answer import Answer, Plan
from router.api.bodies import Json
from router.cluster.fleet import ServedModel
from router.cluster.link import Link
from router.cluster.transfer_probe import time_transfer
from router.errors import ApiError
from router.metrics import worker_figures
from router.state import Router
from router.text.formats import FORMATS, THINKINGS
from router.text.pipeline import TextOptions

PROBE_SECONDS = 20.0
_FIRST = -(2**64)


def operations(router: Router, version: str) -> APIRouter:
    routes, probe = APIRouter(), _Probe(router)

    @routes.get("/live")
    async def live() -> Json:
        return {"status": "ok"}

    @routes.get("/health")
    async def health() -> Json:
        if not router.healthy:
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

    @routes.get("/metrics", response_class=Response)
    async def metrics() -> Response:
        return Response(generate_latest(router.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def admin_only(request: Request) -> None:
        router.access.require_admin(request.headers)

    # Every route that changes the cluster or shows other users' requests belongs on this one.
    admin = APIRouter(dependencies=[Depends(admin_only)])

    @admin.get("/cluster")
    async def cluster() -> Json:
        workers = [
            {
                **{field: getattr(link.info, field) for field in ("id", "role", "model", "host", "pid", "kernels")},
                "state": link.state,
                **worker_figures(link.load),
            }
            for link in router.fleet.links.values()
        ]
        return {"workers": workers, "queued": len(router.dispatcher)}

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
            plan = Plan(model, model.text, [Job("", [0], Sampling(0, 2))], TextOptions(), _FIRST, None)
            answer = Answer(plan, router.dispatcher, router.metrics, time.monotonic())
            try:
                await asyncio.wait_for(answer.collect(), PROBE_SECONDS)
            except TimeoutError:
                return ApiError(503, f"{model.name} gave no answer in {PROBE_SECONDS:g} s.")
            except ApiError as error:
                return error
            finally:
                answer.close()
        return None
