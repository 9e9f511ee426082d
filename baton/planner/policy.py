"""Decides the pools' sizes, and which workers flip between prefill and decode. It uses no socket and no clock.

A *pool* is whatever starts workers in one role, such as a Deployment. A flipped worker stays in its pool, on loan to
the other role. So a pool's size is what its role wants, plus what it lends, less what it borrows.
"""

from collections import deque
from dataclasses import dataclass, field
from math import inf
from typing import NamedTuple

from baton.planner.capacity import StepCosts, WorkersNeeded, decode_workers_needed, prefill_workers_needed
from baton.planner.demand import Demand, DemandHistory, PoolMember
from baton.planner.settings import PlannerSettings
from baton.protocol.settings import Targets
from baton.protocol.workers import ROLES, RoleName

Sizes = dict[RoleName, int]
_OTHER: dict[RoleName, RoleName] = {"prefill": "decode", "decode": "prefill"}


class Resize(NamedTuple):
    pool: RoleName
    before: int
    after: int
    reason: str

    def __str__(self) -> str:
        return f"scale the {self.pool} pool from {self.before} to {self.after}: {self.reason}"


class RoleFlip(NamedTuple):
    worker: str
    role: RoleName
    reason: str

    def __str__(self) -> str:
        return f"flip worker {self.worker} to {self.role}: {self.reason}"


@dataclass
class Decision:
    """What the planner should do now. The new sizes assume that the flips are done first."""

    flips: list[RoleFlip] = field(default_factory=list)
    resizes: list[Resize] = field(default_factory=list)
    holding: str | None = None
    """The reason why the planner holds still, if it lacks the figures to decide."""


class ScalingPolicy:
    def __init__(self, settings: PlannerSettings, targets: Targets) -> None:
        self.needs: dict[RoleName, WorkersNeeded] = {}
        """The workers that each role needs, before bounds and cool-downs."""
        self._settings = settings
        self._targets = targets
        self._history = DemandHistory(settings.load_window, settings.worker_start_seconds)
        self._step_costs = StepCosts(settings.load_window)
        self._desired_history: deque[tuple[float, Sizes]] = deque()
        self._watching_since = inf
        self._no_flips_until = inf if settings.disable_flips else -inf
        self._grown_at = dict.fromkeys(ROLES, -inf)

    def hold(self, reason: str) -> Decision:
        """Decides to change nothing. The cool-down restarts afterwards, since the load in between is unknown."""
        self._history.forget()
        self._watching_since = inf
        return Decision(holding=reason)

    def refused(self, now: float) -> None:
        """Records that a flip has failed. For a while, the pools are then scaled without flips."""
        self._no_flips_until = now + 2 * self._settings.load_window

    def _may_flip(self, now: float) -> bool:
        return now >= self._no_flips_until

    def decide(self, now: float, members: list[PoolMember], pools: Sizes) -> Decision:
        if silent := [member.id for member in members if not member.load]:
            return self.hold(f"there are no fresh figures from worker {', '.join(sorted(silent))}")
        if not members:
            return self.hold("the model has no workers")
        is_pooling = all(member.is_pooling for member in members)
        if not (is_pooling or _flip_candidates(members, "decode", "prefill")):
            return self._restore_decode(now, members, pools)
        self._history.observe(now, members)
        self._watching_since = min(self._watching_since, now)
        if (forecast := self._history.forecast(now)) is None:
            return Decision(holding="the load has not been watched for long enough")
        if is_pooling:
            return self._size_pooling_pool(now, forecast[0], pools["prefill"])
        self.needs = self._needs(now, *forecast, members)
        self._remember(now, desired := self._bounded({role: need.workers for role, need in self.needs.items()}))

        roles = {member.id: member.role for member in members}
        flips = self._lend(now, members, desired, pools)
        roles |= {flip.worker: flip.role for flip in flips}
        have = _add(pools, _borrowed(members, roles))
        wanted = self._bounded({role: self._after_cooldown(now, role, have[role], desired[role]) for role in ROLES})
        if not flips and self._may_flip(now):
            flips = self._give_back(members, have, wanted)
        borrowed = _borrowed(members, roles | {flip.worker: flip.role for flip in flips})
        sizes = {role: wanted[role] - borrowed[role] for role in ROLES}
        for role in ROLES:  # a loan ends when its worker restarts, so each pool keeps its own minimum
            sizes[role] = max(sizes[role], self._settings.bounds(role)[0])
            if borrowed[role] > 0:
                sizes[_OTHER[role]] = min(sizes[_OTHER[role]], self._settings.max_total - sizes[role])
        resizes = [
            Resize(role, pools[role], sizes[role], self._reason(role, wanted[role], borrowed[role]))
            for role in ROLES
            if sizes[role] != pools[role]
        ]
        self._grown_at |= {role: now for role in ROLES if sizes[role] > pools[role]}
        # Shrinking goes first, to free the resources that growing needs.
        return Decision(flips, sorted(resizes, key=lambda resize: resize.after - resize.before))

    def _remember(self, now: float, desired: Sizes) -> None:
        self._desired_history.append((now, desired))
        while self._desired_history[0][0] < now - max(self._settings.scale_down_cooldown, self._settings.load_window):
            self._desired_history.popleft()

    def _size_pooling_pool(self, now: float, demand: Demand, have: int) -> Decision:
        """A model that gives embeddings or scores has only a prefill pool, which must never be empty."""
        fewest, most = self._settings.bounds("prefill")
        self.needs = {"prefill": prefill_workers_needed(demand, self._targets, self._settings.max_total)}
        desired = max(1, fewest, min(self.needs["prefill"].workers, most, self._settings.max_total))
        self._remember(now, {"prefill": desired})
        if (wanted := self._after_cooldown(now, "prefill", have, desired)) == have:
            return Decision()
        if wanted > have:
            self._grown_at["prefill"] = now
        return Decision(resizes=[Resize("prefill", have, wanted, self._reason("prefill", wanted, 0))])

    def _restore_decode(self, now: float, members: list[PoolMember], pools: Sizes) -> Decision:
        """Gets a decode worker back when none is ready. No work is done without one, so the load is unknown."""
        decision, fewest = self.hold(reason := "no decode worker is ready"), self._settings.min_decode
        donors = _flip_candidates(members, "prefill", "decode")
        if self._may_flip(now) and len(donors) > self._settings.bounds("prefill")[0]:
            decision.flips.append(RoleFlip(donors[0].id, "decode", reason))
        if pools["decode"] < fewest:
            if pools["prefill"] > (left := self._settings.max_total - fewest):
                decision.resizes.append(Resize("prefill", pools["prefill"], left, reason))
            decision.resizes.append(Resize("decode", pools["decode"], fewest, reason))
        return decision

    def _needs(
        self, now: float, demand: Demand, growth: float, members: list[PoolMember]
    ) -> dict[RoleName, WorkersNeeded]:
        most, decoders = self._settings.max_total, [m.load for m in members if m.load and m.role == "decode"]
        has_prompts = demand.prompt_seconds > 0
        if len(decoders) < len(members):  # with prefill workers, the local prefills are too short to send to them
            demand = demand._replace(prompt_seconds=max(0.0, demand.prompt_seconds - demand.local_seconds))
        prefill, fits = prefill_workers_needed(demand, self._targets, most), self._step_costs.fits(now, decoders)
        needs = (decode_workers_needed(demand, self._targets, decoders, fit, most) for fit in fits if demand.tokens)
        decode = max(needs, key=lambda need: need.workers, default=WorkersNeeded(0, "there are no streams"))
        if has_prompts and not prefill.workers:  # with no prefill worker, these prompts would seem to need one
            prefill = WorkersNeeded(1, "all prompts are short")
        if self._settings.max_prefill == 0:
            prefill, decode = WorkersNeeded(0, "there is no split"), max(prefill, decode)
        note = ""
        if growth > 1.005:
            window, backlog = self._settings.load_window, self._history.backlog
            note = f" (forecast at {growth:.2f} times the last {window:g} s, with {backlog} jobs queued)"
        return {
            "prefill": prefill._replace(reason=prefill.reason + note),
            "decode": decode._replace(reason=decode.reason + note),
        }

    def _bounded(self, sizes: Sizes) -> Sizes:
        """Applies the bounds. Above `--max-workers`, it cuts the role that has the most workers for its need."""
        bounds = {role: self._settings.bounds(role) for role in ROLES}
        sizes = {role: min(max(sizes[role], bounds[role][0]), bounds[role][1]) for role in ROLES}
        while sum(sizes.values()) > self._settings.max_total:
            reducible = (role for role in ROLES if sizes[role] > bounds[role][0])
            sizes[max(reducible, key=lambda role: (sizes[role] - 1) / max(0.5, self.needs[role].workers))] -= 1
        return sizes

    def _peak_desired(self, role: RoleName, since: float) -> float:
        """Returns the role's largest desired size since then, or infinity if the planner was not watching then."""
        if since < self._watching_since:
            return inf
        return max(sizes.get(role, 0) for at, sizes in self._desired_history if at >= since)

    def _after_cooldown(self, now: float, role: RoleName, have: int, desired: int) -> int:
        if desired > have:
            return desired if now - self._grown_at[role] >= self._settings.scale_up_cooldown else have
        return int(min(have, self._peak_desired(role, now - self._settings.scale_down_cooldown)))

    def _lend(self, now: float, members: list[PoolMember], desired: Sizes, pools: Sizes) -> list[RoleFlip]:
        """Gives a role that is short the workers that the other has not needed lately. A flip beats a cold start."""
        if any(sum(member.pool == pool for member in members) > pools[pool] for pool in ROLES):
            return []  # a pool is shrinking, and it is not known which of its workers will be stopped
        if not self._may_flip(now):
            return []
        for role in ROLES:
            other = _OTHER[role]
            short = desired[role] - sum(member.role == role for member in members)
            donors = _flip_candidates(members, other, role)
            kept = self._peak_desired(other, now - self._settings.load_window / 2)
            spare = len(donors) - min(kept, self._settings.max_total - desired[role])  # --max-workers caps the rest
            if min(short, spare) > 0:
                reason = f"{self.needs[role].reason}, and {other} has {spare:.0f} to spare"
                return [RoleFlip(member.id, role, reason) for member in donors[: int(min(short, spare))]]
        return []

    def _give_back(self, members: list[PoolMember], have: Sizes, wanted: Sizes) -> list[RoleFlip]:
        """Flips borrowed workers back to their own pool's role, which a role does before its own pool shrinks."""
        flips = []
        for role in ROLES:
            on_loan = [member for member in _flip_candidates(members, role, _OTHER[role]) if member.pool != role]
            spare = min(have[role], sum(member.role == role for member in members)) - wanted[role]
            reason = f"it was on loan, and {self.needs[role].reason}"
            flips += [RoleFlip(member.id, member.pool, reason) for member in on_loan[: max(0, spare)]]
        return flips

    def _reason(self, role: RoleName, wanted: int, borrowed: int) -> str:
        need = self.needs[role]
        reason = f"{need.reason}, which needs {need.workers}"
        if wanted != need.workers:
            reason += f"; bounds and cool-downs make that {wanted}"
        if borrowed:
            reason += f"; {abs(borrowed)} {'borrowed' if borrowed > 0 else 'lent'}"
        return reason


def _flip_candidates(members: list[PoolMember], role: RoleName, to: RoleName) -> list[PoolMember]:
    """Returns a role's ready workers in the order to flip them: those borrowed from `to`, and then the idlest."""
    ready = [(m, m.load) for m in members if m.role == role and m.load and m.load.state == "ready"]
    return [m for m, _ in sorted(ready, key=lambda pair: (pair[0].pool != to, pair[1].running + pair[1].waiting))]


def _borrowed(members: list[PoolMember], roles: dict[str, RoleName]) -> Sizes:
    """Returns how many workers each role has borrowed from the other pool, less those that its own pool has lent."""
    return {role: sum((roles[m.id] == role) - (m.pool == role) for m in members) for role in ROLES}


def _add(first: Sizes, second: Sizes) -> Sizes:
    return {role: first[role] + second[role] for role in ROLES}
