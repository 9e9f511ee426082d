"""`baton router`: one router."""

import argparse
import logging

from baton import lifeline, listening
from baton.flags import read
from baton.process import run_until_signalled, start_logging
from baton.settings import LogSettings
from metadata.directory import DirectoryRegistry
from metadata.settings import MetadataSettings
from router.service import serve
from router.settings import RouterSettings

log = logging.getLogger(__name__)


def run(flags: argparse.Namespace) -> None:
    start_logging(read(LogSettings, flags), "router")
    settings = read(RouterSettings, flags)
    registry = DirectoryRegistry(read(MetadataSettings, flags).folder("workers"))
    listener = listening.listen(settings.host, settings.port)
    if not lifeline.tell("listening"):
        log.info("listening at %s, and waiting for workers", listening.url_of(listener))

    def ready() -> None:
        if not lifeline.tell("ready"):
            log.info("ready to serve")

    run_until_signalled(lambda stop: serve(settings, listener, registry, stop, ready))
