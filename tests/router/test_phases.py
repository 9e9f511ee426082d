"""How the router's phases and the workers' spans add up to a timeline, without sockets."""

from hypothesis import given
from hypothesis import strategies as st

from baton.protocol.stats import Span
from baton.router.telemetry.phases import MAX_PHASES, Phases

moments = st.floats(0, 10)
names = st.sampled_from(["queue", "prefill", "transfer", "decode", "recovery", "reply"])


def unaccounted(spans, seconds):
    """Returns the seconds that are in none of the spans, which are pairs of a start and an end."""
    covered = missing = 0.0
    for start, end in [*sorted(spans), (seconds, seconds)]:
        missing, covered = missing + max(0.0, start - covered), max(covered, end)
    return missing


@given(st.lists(st.tuples(moments, names), max_size=200), st.lists(st.tuples(moments, moments)), moments)
def test_the_spans_cover_a_request_exactly_whatever_the_workers_report(marks, reported, seconds):
    phases = Phases()
    for moment, name in sorted(marks):
        phases.enter(name, moment)
    spans = phases.spans([Span("decode", start, end, "w") for start, end in reported], seconds)
    assert unaccounted([(span.start, span.end) for span in spans], seconds) == 0
    assert all(0 <= span.start <= span.end <= seconds for span in spans)
    assert [span.start for span in spans] == sorted(span.start for span in spans)


def test_the_routers_view_stands_in_for_a_worker_that_never_reported():
    phases = Phases()
    for mark in (("queue", 1), ("prefill", 2, "a"), ("decode", 3, "a"), ("recovery", 6), ("prefill", 30, "b")):
        phases.enter(*mark)
    measured = [Span("lost", 5, 6, "a"), Span("wait", 30.001, 31, "b"), Span("prefill", 31, 32, "b")]
    assert [(span.name, span.end, span.worker) for span in phases.spans(measured, 33)] == [
        *(("prepare", 1, None), ("queue", 2, None), ("prefill", 3, "a"), ("decode", 5, "a"), ("lost", 6, "a")),
        *(("recovery", 30.001, None), ("wait", 31, "b"), ("prefill", 33, "b")),
    ]


def test_a_request_with_very_many_phases_keeps_its_longest():
    phases = Phases()
    phases.enter("recovery", 1)
    for number in range(1000):
        phases.enter("queue" if number % 2 else "decode", 100 + number)
    spans = phases.spans([], 2000)
    assert len(spans) <= MAX_PHASES + 1
    assert any(span.name == "recovery" and span.start == 1 and span.end >= 100 for span in spans)
