"""`baton worker`: runs one worker of any role, or one further rank of a tensor-parallel worker."""

import argparse

from baton.launch.media_worker import run_media_worker
from baton.launch.worker import run_worker
from baton.protocol.workers import MEDIA_ROLES


def run(flags: argparse.Namespace) -> None:
    if flags.role in MEDIA_ROLES:
        run_media_worker(flags)
    else:
        run_worker(flags)
