import pytest

from baton.decode_worker.pacing import Pacer
from baton.worker.time_per_token import TimePerToken


def settle(pacer, decode_seconds, token_seconds, streams=4):
    for _ in range(20):
        tokens = pacer.prefill_budget(streams)
        seconds = decode_seconds + tokens * token_seconds
        pacer.observe(tokens, seconds)
    return tokens, seconds


def test_steps_settle_at_the_target_and_follow_a_slowdown():
    pacer = Pacer(0.06)
    assert settle(pacer, 0.01, 0.0001)[1] == pytest.approx(0.06, rel=0.1)
    assert settle(pacer, 0.02, 0.004)[1] == pytest.approx(0.06, rel=0.1)


def test_prompts_still_advance_when_decoding_alone_misses_the_target():
    assert settle(Pacer(0.06), 0.2, 0.003, streams=64)[0] == 32


def test_a_cold_start_is_never_reported_as_a_workers_speed():
    pace, reported = TimePerToken(), []
    for seconds in [5.0, 1.0] + [0.1] * 10:
        pace.observe(100, seconds)
        reported.append(pace.seconds_per_token)
    assert list(filter(None, reported)) == pytest.approx([0.001] * 5)


@pytest.mark.parametrize(("decode_seconds", "target"), [(0.01, 0.06), (0.1, 0.2)])
def test_by_default_the_target_follows_a_model_that_decodes_slowly(decode_seconds, target):
    pacer = Pacer(None)
    for seconds in (decode_seconds, 5.0):  # one stall does not count
        pacer.observe(0, seconds)
    assert settle(pacer, decode_seconds, 0.002)[1] == pytest.approx(target, rel=0.1)


def test_neither_a_cold_start_nor_a_larger_batch_of_the_past_raises_the_target():
    cold, shrunk = Pacer(None), Pacer(None)
    cold.observe(0, 5.0)
    for _ in range(4):
        shrunk.prefill_budget(64)
        shrunk.observe(0, 0.5)
    assert [settle(pacer, 0.01, 0.002)[1] for pacer in (cold, shrunk)] == pytest.approx([0.06, 0.06], rel=0.1)
