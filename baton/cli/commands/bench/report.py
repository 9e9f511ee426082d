"""`baton bench report`: sets saved results side by side."""

import argparse

from baton.benchmarks.results import read_results
from baton.benchmarks.settings import OutputSettings, ReportSettings
from baton.cli.commands.bench.output import reporting
from baton.runtime.flags import read


def run(flags: argparse.Namespace) -> None:
    saved = [(name, each) for name in flags.files for each in read_results(name)]
    labels = [each.label for _, each in saved]
    with reporting(OutputSettings(html=read(ReportSettings, flags).html)) as reported:
        for name, each in saved:
            if labels.count(each.label) > 1:
                each.label += f" in {name}"
            reported.append(each)
