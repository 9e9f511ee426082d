"""`baton router`: one router, or several on one port."""

import argparse
import logging
import os

from baton.launch.listener import listen, routers, url_of
from baton.launch.registry import open_registry
from baton.launch.storage import Storage
from baton.launch.supervisor import Supervisor
from baton.metadata.settings import MetadataSettings
from baton.protocol.keys import ClusterKeys
from baton.protocol.settings import ClusterSettings
from baton.router.http.auth import AccessControl, is_loopback
from baton.router.http.state import AppState
from baton.router.service import serve
from baton.router.settings import AccessSettings, HttpSettings, RouterMediaSettings, RouterSettings, TelemetrySettings
from baton.router.store.settings import StoreSettings
from baton.runtime import lifeline
from baton.runtime.descriptors import allow_many_files
from baton.runtime.flags import as_variables, read
from baton.runtime.process import run_until_signalled, start_logging
from baton.runtime.settings import LogSettings
from baton.runtime.shutdown import Shutdown, while_running

log = logging.getLogger(__name__)


def run(flags: argparse.Namespace) -> None:
    logs, http, cluster = read(LogSettings, flags), read(HttpSettings, flags), read(ClusterSettings, flags)
    settings, metadata = read(RouterSettings, flags), read(MetadataSettings, flags)
    telemetry, store_settings = read(TelemetrySettings, flags), read(StoreSettings, flags)
    media = read(RouterMediaSettings, flags)
    start_logging(logs, "router")
    allow_many_files()
    # Texts are tokenized one at a time, so the tokenizer's thread pool would only add latency.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    listener = listen(http.host, http.port)
    host = listener.getsockname()[0]
    access_settings = read(AccessSettings, flags)
    access = AccessControl(access_settings, host)
    messages = {"listening": f"listening at {url_of(listener, http)}", "ready": "ready to serve"}

    def notify(kind: str) -> None:
        if not lifeline.send(kind):
            log.info("%s", messages[kind])

    if http.router_processes > 1:
        variables = as_variables(logs, cluster, settings, metadata, access_settings, store_settings, telemetry, media)
        notify("listening")
        supervisor = Supervisor(routers(http, listener, variables), lambda: notify("ready"))
        run_until_signalled(supervisor.run, cluster.drain_timeout)
        return
    if access.is_open and not is_loopback(host):
        log.warning("anyone who can reach %s can use the models; set --api-key to prevent that", host)
    registry = open_registry(metadata)
    keys = ClusterKeys.derive(cluster.cluster_secret)
    storage = Storage(store_settings, media, metadata, access_settings)
    stores, files = storage.stores(), storage.files()

    async def main(shutdown: Shutdown) -> None:
        router = AppState(settings, telemetry, access, keys, stores, registry, media, files)
        sharing_check = storage.sharing.watch(registry, shutdown.is_set)
        await while_running(serve(router, http, listener, shutdown, notify), sharing_check)

    run_until_signalled(main, cluster.drain_timeout)
