"""Does with each finished request's timeline all that is done with one."""

import logging
from typing import TYPE_CHECKING

from protocol.logs import REQUEST_LOG
from protocol.messages import Keep
from protocol.records import Search, Timeline, Timelines
from router.cluster.fleet import Fleet
from router.settings import TelemetrySettings
from router.telemetry.labels import CustomLabels
from router.telemetry.trail import Trail

if TYPE_CHECKING:
    from router.telemetry.tracing import Tracing

log = logging.getLogger(REQUEST_LOG)

_LOGGED = (
    *("request_id", "response_id", "model", "key", "status", "seconds", "first_token", "longest_gap"),
    *("prompt_tokens", "cached_tokens", "completion_tokens"),
)


class Recorder:
    """A timeline is kept here and on one worker. So every router can find it, and it outlives either."""

    def __init__(self, settings: TelemetrySettings, fleet: Fleet) -> None:
        self.labels = CustomLabels(settings.metric_labels)
        self._fleet = fleet
        self._timelines = Timelines()
        self._tracing: Tracing | None = None
        if settings.otlp_traces_endpoint:
            from router.telemetry import tracing  # it costs time and memory that most routers need not spend

            self._tracing = tracing.Tracing(settings.otlp_traces_endpoint)

    def begin(self, request_id: str) -> Trail:
        return Trail(request_id, self.labels.unset, self._finished)

    def _finished(self, trail: Trail) -> None:
        timeline = trail.timeline()
        if log.isEnabledFor(logging.INFO):
            fields = {field: getattr(timeline, field) for field in _LOGGED}
            log.info("request ended with %d after %.3f s", timeline.status, timeline.seconds, extra={"fields": fields})
        if not trail.model:  # it was refused at once, perhaps for lack of a key
            return
        self._timelines.add(timeline)
        keepers = (trail.last_worker, *self._fleet.links.values())
        if keeper := next((link for link in keepers if link and link.takes_jobs and link.info.keeps_records), None):
            keeper.tell(Keep(timeline))
        if self._tracing:
            self._tracing.export(timeline, trail.trace_headers)

    async def search(self, search: Search) -> list[Timeline]:
        replies = await self._fleet.ask_all(search)
        return search.among([*self._timelines, *(each for _, reply in replies for each in reply.timelines)])

    def close(self) -> None:
        if self._tracing:
            self._tracing.close()
