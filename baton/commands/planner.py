"""`baton planner`: sizes one model's pools."""

import argparse

from baton.flags import read
from baton.membership import open_registry
from baton.process import run_until_signalled, start_logging
from baton.settings import LogSettings
from metadata.settings import MetadataSettings
from planner.kubernetes import Deployments
from planner.pools import Pools, Published
from planner.service import Planner
from planner.settings import ActionSettings, PlannerSettings
from planner.webhook import Webhook
from protocol.channel import Guard
from protocol.descriptors import allow_many_files
from protocol.keys import Keys
from protocol.settings import ClusterSettings, Targets
from protocol.shutdown import Shutdown, while_running


def run(flags: argparse.Namespace) -> None:
    actions, targets = read(ActionSettings, flags), read(Targets, flags).for_planning()
    start_logging(read(LogSettings, flags), "planner")
    allow_many_files()
    pools: Pools = Published()
    if actions.kubernetes:
        pools = Deployments(actions)
    elif actions.webhook:
        pools = Webhook(actions.webhook, actions.webhook_key)
    planner = Planner(read(PlannerSettings, flags), targets, actions, pools)
    registry, keys = (
        open_registry(read(MetadataSettings, flags)),
        Keys.derive(read(ClusterSettings, flags).cluster_secret),
    )

    async def main(shutdown: Shutdown) -> None:
        await while_running(shutdown.wait(), planner.run(registry, Guard(keys)))

    run_until_signalled(main, 0)
