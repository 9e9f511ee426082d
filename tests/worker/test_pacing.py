import pytest

from decode_worker.pacing import Pacer


def settle(pacer, decode_seconds, token_seconds, streams=4):
    for _ in range(20):
        tokens = pacer.prefill_tokens(streams)
        seconds = decode_seconds + tokens * token_seconds
        pacer.observe(tokens, seconds)
    return tokens, seconds


def test_steps_settle_at_the_target_and_follow_a_slowdown():
    pacer = Pacer(0.06)
    assert settle(pacer, 0.01, 0.0001)[1] == pytest.approx(0.06, rel=0.1)
    assert settle(pacer, 0.02, 0.004)[1] == pytest.approx(0.06, rel=0.1)


def test_prompts_still_advance_when_decoding_alone_misses_the_target():
    assert settle(Pacer(0.06), 0.2, 0.003, streams=64)[0] == 32
