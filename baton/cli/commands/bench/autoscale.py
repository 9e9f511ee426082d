"""`baton bench autoscale`: what the planner would save on some traffic, by simulation."""

import argparse

from baton.benchmarks.settings import AutoscaleSettings, OutputSettings, TrafficSettings
from baton.benchmarks.simulation.autoscaling import Autoscaling
from baton.benchmarks.simulation.sizing import Pools, smallest_split, smallest_whole
from baton.benchmarks.traffic import at_rate, busiest, rates_over, swung
from baton.cli.commands.bench.output import progress, reporting
from baton.cli.commands.bench.runs import count_requests
from baton.cli.commands.bench.simulate import empty_results, lasting_traffic, simulation_of
from baton.planner.policy import Sizes
from baton.planner.settings import PlannerSettings
from baton.runtime.flags import read
from baton.runtime.startup import StartupError

PEAK_SECONDS = 300.0
PEAK_SHARE = 0.95


def run(flags: argparse.Namespace) -> None:
    wanted, own, simulation = read(TrafficSettings, flags), read(AutoscaleSettings, flags), simulation_of(flags)
    planning = read(PlannerSettings, flags)
    simulation.targets.for_planning()
    if len(wanted.rate) > 1 or not (wanted.rate or wanted.trace):
        raise StartupError("the planner is tried on one load; give --trace, or one --rate")
    traffic = lasting_traffic(wanted, simulation.targets)
    traffic = swung(at_rate(traffic, *wanted.rate) if wanted.rate else traffic, own.swing)
    if traffic[-1].at < 2 * PEAK_SECONDS:
        raise StartupError(f"this traffic lasts {traffic[-1].at:.0f} s, too short to scale for; raise --requests")
    peak = busiest(traffic, PEAK_SECONDS)

    def passes(pools: Pools) -> bool:
        with progress(f"sizing for the peak: {pools}", count_requests(peak)) as finished:
            return (simulation.run(peak, *pools, finished=finished, gives_up=True).met_targets or 0) >= PEAK_SHARE

    with reporting(read(OutputSettings, flags)) as reported:
        smallest = smallest_whole if planning.max_prefill == 0 else smallest_split
        if not (fixed := smallest(planning.most_in_all, passes)):
            raise StartupError(f"no pools of {planning.most_in_all} workers carry the peak; raise --max-workers")
        with progress("simulating fixed pools", count_requests(traffic)) as finished:
            reported.append(empty_results(f"{fixed.prefill} prefill, {fixed.decode} decode", simulation, wanted))
            reported[-1].add(simulation.run(traffic, *fixed, finished=finished))
        with progress("simulating the planner", count_requests(traffic)) as finished:
            first: Sizes = {"prefill": fixed.prefill, "decode": fixed.decode}
            outcome = Autoscaling(simulation, planning, first, finished).run(traffic)
            reported.append(empty_results("planner", simulation, wanted))
            reported[-1].add(outcome.run)
        for moment, decision in outcome.decisions if own.show_decisions else ():
            print(f"{moment:7.0f} s  {decision}")
    rates, cost = rates_over(traffic, PEAK_SECONDS), sum(fixed) * traffic[-1].at
    print(f"Over five minutes at a time, the load went from {min(rates):.3g} to {max(rates):.3g} arrivals/s.")
    print(
        f"Simulated: the planner met the targets for {outcome.run.met_targets:.1%} of requests, with "
        f"{outcome.worker_seconds:,.0f} worker-seconds. That is {outcome.worker_seconds / cost:.0%} of the "
        f"{cost:,.0f} of {fixed}, the fewest that meet them for {PEAK_SHARE:.0%} in the busiest five minutes."
    )
