"""`baton planner`: the autoscaler for one model's prefill and decode pools."""

import argparse

from baton.launch.registry import open_registry
from baton.metadata.settings import MetadataSettings
from baton.planner.kubernetes import Deployments
from baton.planner.pools import MetricsOnlyPools, Pools
from baton.planner.service import Planner
from baton.planner.settings import ActionSettings, PlannerSettings
from baton.planner.webhook import Webhook
from baton.protocol.channel import SocketGuard
from baton.protocol.keys import ClusterKeys
from baton.protocol.settings import ClusterSettings, Targets
from baton.runtime.descriptors import allow_many_files
from baton.runtime.flags import read
from baton.runtime.process import run_until_signalled, start_logging
from baton.runtime.settings import LogSettings
from baton.runtime.shutdown import Shutdown, while_running


def run(flags: argparse.Namespace) -> None:
    actions, targets = read(ActionSettings, flags), read(Targets, flags).for_planning()
    start_logging(read(LogSettings, flags), "planner")
    allow_many_files()
    pools: Pools = MetricsOnlyPools()
    if actions.kubernetes:
        pools = Deployments(actions)
    elif actions.webhook:
        pools = Webhook(actions.webhook, actions.webhook_key)
    planner = Planner(read(PlannerSettings, flags), targets, actions, pools)
    registry = open_registry(read(MetadataSettings, flags))
    keys = ClusterKeys.derive(read(ClusterSettings, flags).cluster_secret)

    async def main(shutdown: Shutdown) -> None:
        await while_running(shutdown.wait(), planner.run(registry, SocketGuard(keys)))

    run_until_signalled(main, 0)
