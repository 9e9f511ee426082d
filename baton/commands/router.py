"""`baton router`: one router, or several on one port."""

import argparse
import logging
import os

from baton import lifeline, listening
from baton.flags import as_variables, read
from baton.membership import open_registry
from baton.process import run_until_signalled, start_logging
from baton.settings import LogSettings
from baton.storage import Storage
from baton.supervisor import Supervisor
from metadata.settings import MetadataSettings
from protocol.descriptors import allow_many_files
from protocol.keys import Keys
from protocol.settings import ClusterSettings
from protocol.shutdown import Shutdown, while_running
from router.api.access import Access, is_loopback
from router.service import serve
from router.settings import (
    AccessSettings,
    HttpSettings,
    RouterMediaSettings,
    RouterSettings,
    TelemetrySettings,
)
from router.state import Router
from router.store.settings import StoreSettings

log = logging.getLogger(__name__)


def run(flags: argparse.Namespace) -> None:
    logs, http, cluster = read(LogSettings, flags), read(HttpSettings, flags), read(ClusterSettings, flags)
    settings, metadata = read(RouterSettings, flags), read(MetadataSettings, flags)
    telemetry, storing = read(TelemetrySettings, flags), read(StoreSettings, flags)
    media = read(RouterMediaSettings, flags)
    start_logging(logs, "router")
    allow_many_files()
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # texts come one at a time, so a pool only adds a hop
    listener = listening.listen(http.host, http.port)
    access_settings, host = read(AccessSettings, flags), listener.getsockname()[0]
    access = Access(access_settings, host)
    news = {"listening": f"listening at {listening.url_of(listener, http)}", "ready": "ready to serve"}

    def tell(kind: str) -> None:
        if not lifeline.tell(kind):
            log.info("%s", news[kind])

    if http.router_processes > 1:
        variables = as_variables(logs, cluster, settings, metadata, access_settings, storing, telemetry, media)
        tell("listening")
        supervisor = Supervisor(listening.routers(http, listener, variables), lambda: tell("ready"))
        run_until_signalled(supervisor.run, cluster.drain_timeout)
        return
    if access.is_open and not is_loopback(host):
        log.warning("anyone who can reach %s can use the models; set --api-key to prevent that", host)
    registry, keys = open_registry(metadata), Keys.derive(cluster.cluster_secret)
    storage = Storage(storing, media, metadata, access_settings)
    store, video_store, files = storage.responses(), storage.video_jobs(), storage.files()

    async def main(shutdown: Shutdown) -> None:
        router = Router(settings, telemetry, access, keys, store, registry, media, files)
        meeting = storage.sharing.watch(registry, shutdown.is_set)
        await while_running(serve(router, video_store, http, listener, shutdown, tell), meeting)

    run_until_signalled(main, cluster.drain_timeout)
