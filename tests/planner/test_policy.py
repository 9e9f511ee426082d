"""The planner's decisions, on figures that the test makes up."""

from collections import Counter
from itertools import count

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import structs

from baton.engine.core.scheduler import Chunk
from baton.engine.core.sequence import Sequence
from baton.planner.demand import PoolMember
from baton.planner.policy import ScalingPolicy
from baton.planner.settings import PlannerSettings
from baton.protocol.settings import Targets
from baton.protocol.workers import Fingerprint, Load, StepCost, Totals
from baton.runtime.startup import StartupError
from baton.worker.step_meter import StepMeter
from tests.support.engines import job


class Toy:
    """Workers that start and flip at once, and share whatever load they are said to have."""

    step_cost = StepCost(0.01, 0.001)

    def __init__(self, prefill, decode, targets=(2, 0.1), is_pooling=False, **options):
        self.is_pooling = is_pooling
        self.policy = ScalingPolicy(PlannerSettings(**{"max_workers": 20} | options), Targets(*targets))
        self.now, self.members, self.log, self._ids = 0.0, [], [], count()
        for pool, size in (("prefill", prefill), ("decode", decode)):
            self._resize(pool, size)

    pools = property(lambda self: Counter({"prefill": 0, "decode": 0}) + Counter(m.pool for m in self.members))
    roles = property(lambda self: tuple(sum(m.role == role for m in self.members) for role in ("prefill", "decode")))

    def _resize(self, pool, size):
        while self.pools[pool] > size:
            self.members.remove(next(member for member in self.members if member.pool == pool))
        while self.pools[pool] < size:
            load = Load(totals=Totals(), role=pool, step_cost=self.step_cost, most_jobs=256, is_pooling=self.is_pooling)
            self.members.append(PoolMember(str(next(self._ids)), pool, load))

    def _change(self, member, **fields):
        self.members[self.members.index(member)] = member._replace(load=structs.replace(member.load, **fields))

    def run(self, seconds, prompt_load=0.0, tokens=0.0, backlog=0, stale=False, is_batch=False):
        for _ in range(int(seconds / 5)):
            self.now += 5
            prefill, decode = self.roles
            for member in list(self.members):
                totals = structs.replace(member.load.totals)
                if member.role == "prefill":
                    totals.prompt_seconds += 5 * prompt_load / prefill
                else:
                    totals.jobs += 5 * 20 / decode
                    totals.tokens_generated += 5 * tokens / decode
                if self.is_pooling:
                    totals.jobs += 5 * 20 / prefill
                if is_batch:
                    totals.batch_jobs, totals.batch_tokens_generated = totals.jobs, totals.tokens_generated
                    totals.batch_prompt_seconds = totals.prompt_seconds
                self._change(member, totals=totals, backlog=backlog)
            seen = [self.members[0]._replace(load=None), *self.members[1:]] if stale else self.members
            self.decision = self.policy.decide(self.now, seen, self.pools)
            self.log += [*map(str, self.decision.flips), *map(str, self.decision.resizes)]
            for flip in self.decision.flips:
                self._change(next(member for member in self.members if member.id == flip.worker), role=flip.role)
            for resize in self.decision.resizes:
                self._resize(resize.pool, resize.after)
        return self.roles


def test_each_pool_follows_its_own_load_and_says_why():
    toy = Toy(1, 1)
    # At 60 ms a step, 50 streams make 833 tokens/s.
    assert toy.run(300, prompt_load=3, tokens=3000) == (4, 4)
    assert any("scale the prefill pool from 1 to 4: 20.00 prompts/s would keep 3.00" in line for line in toy.log)
    assert toy.run(300, prompt_load=0.5, tokens=3000) == (1, 4)
    assert toy.run(300) == (1, 1)


def test_a_pooling_model_has_only_its_prefill_pool_sized():
    toy = Toy(1, 0, is_pooling=True)
    assert toy.run(120, prompt_load=3.0) > (3, 0)
    assert toy.run(400) == (1, 0)
    assert not [entry for entry in toy.log if "decode" in entry]


def test_batches_do_not_grow_a_pool():
    load = {"prompt_load": 3.0, "tokens": 4000}
    assert Toy(1, 1).run(120, **load, is_batch=True) == (1, 1)
    assert min(Toy(1, 1).run(120, **load)) > 1


def test_tighter_targets_take_more_workers():
    loose, tight = (Toy(1, 1, targets).run(300, prompt_load=3, tokens=3000) for targets in ((2, 0.1), (0.2, 0.03)))
    assert tight[0] > loose[0]
    assert tight[1] > loose[1]


def test_jobs_that_wait_at_routers_count_although_no_worker_has_seen_them():
    assert Toy(1, 1).run(100, prompt_load=0.8) == (1, 1)
    assert Toy(1, 1).run(100, prompt_load=0.8, backlog=600)[0] > 1


def test_a_pool_shrinks_only_after_its_cool_down():
    toy = Toy(5, 5, scale_down_cooldown=200)
    assert toy.run(195) == (5, 5)
    assert toy.run(30) == (1, 1)


def test_a_pool_grows_once_in_its_cool_down():
    toy = Toy(1, 1, scale_up_cooldown=500)
    first = toy.run(100, prompt_load=2)
    assert toy.run(300, prompt_load=8) == first
    assert toy.run(200, prompt_load=8) == (10, 1)


def test_it_holds_still_on_stale_figures_and_does_not_take_the_gap_for_a_lull():
    toy = Toy(4, 4)
    toy.run(100, prompt_load=3, tokens=3000)
    assert toy.run(1000, stale=True) == (4, 4)
    assert "no fresh figures from worker 0" in toy.decision.holding
    assert toy.run(80) == (4, 4)
    assert not toy.log
    assert toy.policy.decide(toy.now + 5, [], toy.pools).holding == "the model has no workers"


def test_a_short_pool_borrows_before_it_grows_and_gives_back_before_it_shrinks():
    toy = Toy(5, 1, scale_down_cooldown=600, max_workers=6)
    toy.run(60)
    assert toy.run(100, tokens=2000) == (3, 3)
    assert toy.pools == {"prefill": 5, "decode": 1}
    assert all(line.startswith("flip worker") for line in toy.log)
    assert toy.run(1000) == (1, 1)
    assert all(member.role == member.pool for member in toy.members)


def test_decoders_that_are_all_restarting_are_not_taken_for_a_lull():
    toy = Toy(4, 4)
    toy.run(100, prompt_load=3, tokens=3000)
    left = [member for member in toy.members if member.pool == "prefill"]
    for _ in range(100):
        toy.now += 5
        decision = toy.policy.decide(toy.now, left, toy.pools)
        assert (decision.resizes, [flip.role for flip in decision.flips]) == ([], ["decode"])


def test_a_loan_never_cancels_a_pool_s_last_worker_that_is_still_starting():
    toy = Toy(3, 1)
    toy.run(20)
    starting, sizes = toy.members.pop(), {"prefill": 3, "decode": 1}
    toy._change(toy.members[0], role="decode")
    for _ in range(100):
        toy.now += 5
        assert "decode" not in [resize.pool for resize in toy.policy.decide(toy.now, toy.members, sizes).resizes]
    toy.members.append(starting)
    toy.run(10)
    assert all(member.role == member.pool for member in toy.members)


def test_workers_that_are_about_to_be_taken_away_are_not_lent():
    toy = Toy(1, 3, scale_down_cooldown=600)
    toy.run(100)
    toy.now += 5
    toy._change(toy.members[0], totals=Totals(prompt_seconds=200))
    decision = toy.policy.decide(toy.now, toy.members, {"prefill": 1, "decode": 1})
    assert (decision.flips, [resize.pool for resize in decision.resizes]) == ([], ["prefill"])


def test_after_a_refused_flip_the_short_pool_grows_instead():
    toy = Toy(5, 1, scale_down_cooldown=600)
    toy.run(60)
    toy.policy.refused(toy.now)
    assert toy.run(100, tokens=2000) == (5, 3)


def test_prompts_that_are_too_short_to_split_ask_for_no_prefill_worker():
    toy = Toy(1, 4, min_prefill=0)
    for _ in range(40):
        for member in [member for member in toy.members if member.role == "decode"]:
            totals = member.load.totals
            toy._change(member, totals=structs.replace(totals, prompt_seconds=totals.prompt_seconds + 3))
        assert toy.run(5, tokens=100)[0] == 1


@pytest.mark.parametrize(("seconds", "decoders"), [(5, 2), (60, 6)])
def test_slow_steps_are_remembered_only_if_they_last(seconds, decoders):
    toy = Toy(1, 2)
    for cost, lasting in ((0.001, 100), (0.004, seconds), (0.001, 400)):
        for member in list(toy.members):
            toy._change(member, step_cost=StepCost(0.01, cost))
        toy.step_cost = StepCost(0.01, cost)
        toy.run(lasting, tokens=1000)
    assert toy.roles[1] == decoders


def test_a_bound_on_one_pool_is_not_undone_by_a_default():
    assert PlannerSettings(max_decode=16).max_total > 16
    assert PlannerSettings(max_prefill=0).bounds("prefill") == (0, 0)


def test_what_the_bound_would_take_from_one_pool_for_the_other_is_flipped_at_once():
    toy = Toy(5, 1, max_workers=6)
    assert toy.run(20, tokens=2000) == (3, 3)
    assert toy.pools == {"prefill": 5, "decode": 1}


def test_flips_can_be_switched_off():
    toy = Toy(5, 1, max_workers=6, scale_down_cooldown=600, disable_flips=True)
    assert toy.run(200, tokens=2000) == (3, 3)
    assert toy.pools == {"prefill": 3, "decode": 3}


@settings(max_examples=40)
@given(st.lists(st.tuples(st.sampled_from([5, 40, 200]), st.floats(0, 9), st.floats(0, 8000)), min_size=2, max_size=8))
def test_no_load_takes_it_past_its_bounds_or_leaves_it_without_a_decoder(phases):
    toy = Toy(2, 2, max_prefill=5, min_decode=2, max_workers=7)
    for seconds, prompt_load, tokens in phases:
        for _ in range(seconds // 5):
            assert toy.run(5, prompt_load, tokens)[1] >= 2
            assert len(toy.members) <= 7
            assert toy.pools["decode"] >= 2
    prefill, decode = toy.run(400, prompt_load, tokens)
    assert 1 <= prefill <= 5
    assert decode >= 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"min_decode": 3, "max_decode": 2}, "--max-decode is 2"),
        ({"min_prefill": 4, "max_workers": 4}, "--max-workers"),
    ],
)
def test_bounds_that_cannot_hold_are_refused(options, message):
    with pytest.raises(StartupError, match=message):
        PlannerSettings(**options)


def test_a_worker_learns_what_a_step_costs_and_what_part_went_to_a_prompt():
    meter, sequence = StepMeter(Totals()), Sequence(job([1] * 100), Fingerprint("w", "d", "t", "k", "l", 16))
    stream = Chunk(sequence, 100, 101, True)
    for streams in [1, 8, 20, 30] * 50:
        meter.record_step([stream] * streams, 0.02 + 0.003 * streams)
    assert meter.step_cost == pytest.approx((0.02, 0.003), rel=0.02)
    meter.record_step([stream] * 10 + [Chunk(sequence, 0, 50, False)], 0.25)
    assert meter.totals.prompt_seconds == pytest.approx(0.2, rel=0.02)
