"""What is kept of requests, without sockets."""

import time

import pytest

from baton.protocol import stats
from baton.protocol.stats import RECENT, SLOWEST, Timeline, TimelineBuffer, TimelineQuery
from baton.router.settings import TelemetrySettings
from baton.router.telemetry.labels import CustomLabels
from baton.runtime.startup import StartupError


def timeline(name, first_token=0.1, gap=0.01, seconds=1.0, age=0.0):
    return Timeline(name, name, "", "m", "k", 200, time.time() - age, seconds, first_token, gap)


def test_slow_requests_outlast_all_others_but_not_for_ever():
    kept = TimelineBuffer()
    for each in (
        timeline("quick", first_token=0.01),
        timeline("long", first_token=0.01, seconds=900),
        timeline("late", first_token=5),
        timeline("stalled", gap=7),
        timeline("never answered", first_token=None, seconds=6),
        timeline("ancient", first_token=99, age=stats.SLOW_SECONDS + 1),
    ):
        kept.add(each)
    for number in range(3 * RECENT):
        kept.add(timeline(str(number)))
    assert len(list(kept)) == RECENT + SLOWEST
    assert [each.id for each in TimelineQuery(3, slowest=True).among(kept)] == ["stalled", "never answered", "late"]
    assert not {"quick", "long", "ancient"} & {each.id for each in kept}


def test_clients_cannot_make_series_without_end():
    labels = CustomLabels(("team", "app"))
    assert labels.values('{"app": "x", "unlisted": "y"}') == ("", "x")
    assert labels.values(f'{{"team": "{"x" * 65}"}}') == ("other", "")
    assert len({labels.values(f'{{"team": "{number}"}}') for number in range(1000)}) == 101
    assert labels.values('{"team": "7"}') == ("7", "")


@pytest.mark.parametrize("names", [("model",), ("le",), ("a-b",), ("__x",), ("a", "a")])
def test_a_label_that_prometheus_could_not_take_is_refused_at_start(names):
    with pytest.raises(StartupError, match="--metric-labels"):
        TelemetrySettings(names)
