"""Decides the pools' sizes and the flips. It knows no socket and no clock.

A *pool* is whatever starts workers in one role, such as a Deployment. A flipped worker stays in its pool, on loan to
the other role. So a pool's size is what its role wants, plus what it lends, less what it borrows.
"""

from collections import deque
from dataclasses import dataclass, field
from math import inf
from typing import NamedTuple

from baton.planner.capacity import StepCosts, WorkersNeeded, for_prompts, for_streams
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
    """The sizes hold only once the flips are done."""

    flips: list[RoleFlip] = field(default_factory=list)
    resizes: list[Resize] = field(default_factory=list)
    holding: str | None = None
    """Why nothing can be decided."""


class ScalingPolicy:
    def __init__(self, settings: PlannerSettings, targets: Targets) -> None:
        self.needs: dict[RoleName, WorkersNeeded] = {}
        """Before any bound or cool-down."""
        self._settings = settings
        self._targets = targets
        self._history = DemandHistory(settings.load_window, settings.worker_start_seconds)
        self._step_costs = StepCosts(settings.load_window)
        self._wishes: deque[tuple[float, Sizes]] = deque()
        self._watching_since = inf
        self._no_flips_until = inf if settings.disable_flips else -inf
        self._grown_at = dict.fromkeys(ROLES, -inf)

    def hold(self, reason: str) -> Decision:
        """The cool-down starts again afterwards, since nothing is known of the meantime."""
        self._history.forget()
        self._watching_since = inf
        return Decision(holding=reason)

    def refused(self, now: float) -> None:
        """A flip has failed. For a while the pools are scaled without any."""
        self._no_flips_until = now + 2 * self._settings.load_window

    def _may_flip(self, now: float) -> bool:
        return now >= self._no_flips_until

    def decide(self, now: float, members: list[PoolMember], pools: Sizes) -> Decision:
        if silent := [member.id for member in members if not member.load]:
            return self.hold(f"there are no fresh figures from worker {', '.join(sorted(silent))}")
        if not members:
            return self.hold("the model has no workers")
        if not _idlest(members, "decode", "prefill"):
            return self._rescue(now, members, pools)
        self._history.observe(now, members)
        self._watching_since = min(self._watching_since, now)
        if (forecast := self._history.forecast(now)) is None:
            return Decision(holding="the load has not been watched for long enough")
        self.needs = self._needs(now, *forecast, members)
        wished = self._bounded({role: need.workers for role, need in self.needs.items()})
        self._wishes.append((now, wished))
        while self._wishes[0][0] < now - max(self._settings.scale_down_cooldown, self._settings.load_window):
            self._wishes.popleft()

        roles = {member.id: member.role for member in members}
        flips = self._lend(now, members, wished, pools)
        roles |= {flip.worker: flip.role for flip in flips}
        have = _add(pools, _borrowed(members, roles))
        wanted = self._bounded({role: self._cooled(now, role, have[role], wished[role]) for role in ROLES})
        flips += [] if flips or not self._may_flip(now) else self._give_back(members, have, wanted)
        borrowed = _borrowed(members, roles | {flip.worker: flip.role for flip in flips})
        sizes = {role: wanted[role] - borrowed[role] for role in ROLES}
        for role in ROLES:  # a loan ends when its worker restarts, so each pool keeps its own minimum
            sizes[role] = max(sizes[role], self._settings.bounds(role)[0])
            if borrowed[role] > 0:
                sizes[_OTHER[role]] = min(sizes[_OTHER[role]], self._settings.most_in_all - sizes[role])
        resizes = [
            Resize(role, pools[role], sizes[role], self._reason(role, wanted[role], borrowed[role]))
            for role in ROLES
            if sizes[role] != pools[role]
        ]
        self._grown_at |= {role: now for role in ROLES if sizes[role] > pools[role]}
        return Decision(flips, sorted(resizes, key=lambda resize: resize.after - resize.before))  # free, then take

    def _rescue(self, now: float, members: list[PoolMember], pools: Sizes) -> Decision:
        """Without a decoder no work is done, so the figures say nothing of the load."""
        decision, fewest = self.hold(reason := "no decode worker is ready"), self._settings.min_decode
        donors = _idlest(members, "prefill", "decode")
        if self._may_flip(now) and len(donors) > self._settings.bounds("prefill")[0]:
            decision.flips.append(RoleFlip(donors[0].id, "decode", reason))
        if pools["decode"] < fewest:
            if pools["prefill"] > (left := self._settings.most_in_all - fewest):
                decision.resizes.append(Resize("prefill", pools["prefill"], left, reason))
            decision.resizes.append(Resize("decode", pools["decode"], fewest, reason))
        return decision

    def _needs(
        self, now: float, demand: Demand, growth: float, members: list[PoolMember]
    ) -> dict[RoleName, WorkersNeeded]:
        most, decoders = self._settings.most_in_all, [m.load for m in members if m.load and m.role == "decode"]
        has_prompts = demand.prompt_seconds > 0
        if len(decoders) < len(members):  # then what decode workers read themselves is too short to be split
            demand = demand._replace(prompt_seconds=max(0.0, demand.prompt_seconds - demand.local_seconds))
        prefill, lines = for_prompts(demand, self._targets, most), self._step_costs.lines(now, decoders)
        needs = (for_streams(demand, self._targets, decoders, line, most) for line in lines if demand.tokens)
        decode = max(needs, key=lambda need: need.workers, default=WorkersNeeded(0, "there are no streams"))
        if has_prompts and not prefill.workers:  # with none, they would look like prompts that need one
            prefill = WorkersNeeded(1, "all prompts are short")
        if self._settings.max_prefill == 0:
            prefill, decode = WorkersNeeded(0, "there is no split"), max(prefill, decode)
        note = f" (forecast at {growth:.2f} times the last {self._settings.load_window:g} s" if growth > 1.005 else ""
        note += f", with {self._history.backlog} jobs queued)" if note else ""
        return {
            "prefill": prefill._replace(reason=prefill.reason + note),
            "decode": decode._replace(reason=decode.reason + note),
        }

    def _bounded(self, sizes: Sizes) -> Sizes:
        """Past the bound on both, workers are taken from the role that has most for its need."""
        bounds = {role: self._settings.bounds(role) for role in ROLES}
        sizes = {role: min(max(sizes[role], bounds[role][0]), bounds[role][1]) for role in ROLES}
        while sum(sizes.values()) > self._settings.most_in_all:
            able = (role for role in ROLES if sizes[role] > bounds[role][0])
            sizes[max(able, key=lambda role: (sizes[role] - 1) / max(0.5, self.needs[role].workers))] -= 1
        return sizes

    def _most_wished(self, role: RoleName, since: float) -> float:
        """If it has not been watched for that long, nobody knows."""
        return inf if since < self._watching_since else max(sizes[role] for at, sizes in self._wishes if at >= since)

    def _cooled(self, now: float, role: RoleName, have: int, wished: int) -> int:
        if wished > have:
            return wished if now - self._grown_at[role] >= self._settings.scale_up_cooldown else have
        return int(min(have, self._most_wished(role, now - self._settings.scale_down_cooldown)))

    def _lend(self, now: float, members: list[PoolMember], wished: Sizes, pools: Sizes) -> list[RoleFlip]:
        """A role that is short takes what the other has had to spare for a while. That is quicker than any start."""
        if any(sum(member.pool == pool for member in members) > pools[pool] for pool in ROLES):
            return []  # some are about to be taken away, and nobody knows which
        for role in ROLES if self._may_flip(now) else ():
            other = _OTHER[role]
            short = wished[role] - sum(member.role == role for member in members)
            donors = _idlest(members, other, role)
            kept = self._most_wished(other, now - self._settings.load_window / 2)
            spare = len(donors) - min(kept, self._settings.most_in_all - wished[role])  # or the bound would take them
            if min(short, spare) > 0:
                reason = f"{self.needs[role].reason}, and {other} has {spare:.0f} to spare"
                return [RoleFlip(member.id, role, reason) for member in donors[: int(min(short, spare))]]
        return []

    def _give_back(self, members: list[PoolMember], have: Sizes, wanted: Sizes) -> list[RoleFlip]:
        """A role that shrinks first returns what it has borrowed."""
        flips = []
        for role in ROLES:
            guests = [member for member in _idlest(members, role, _OTHER[role]) if member.pool != role]
            spare = min(have[role], sum(member.role == role for member in members)) - wanted[role]
            reason = f"it was on loan, and {self.needs[role].reason}"
            flips += [RoleFlip(member.id, member.pool, reason) for member in guests[: max(0, spare)]]
        return flips

    def _reason(self, role: RoleName, wanted: int, borrowed: int) -> str:
        need = self.needs[role]
        reason = f"{need.reason}, which needs {need.workers}"
        reason += f"; bounds and cool-downs make that {wanted}" * (wanted != need.workers)
        return reason + (f"; {abs(borrowed)} {'borrowed' if borrowed > 0 else 'lent'}" if borrowed else "")


def _idlest(members: list[PoolMember], role: RoleName, to: RoleName) -> list[PoolMember]:
    """The workers of a role that could be flipped, with those first for which that is going home."""
    ready = [(m, m.load) for m in members if m.role == role and m.load and m.load.state == "ready"]
    return [m for m, _ in sorted(ready, key=lambda pair: (pair[0].pool != to, pair[1].running + pair[1].waiting))]


def _borrowed(members: list[PoolMember], roles: dict[str, RoleName]) -> Sizes:
    """What each role has from the other pool, less what its own pool has lent."""
    return {role: sum((roles[m.id] == role) - (m.pool == role) for m in members) for role in ROLES}


def _add(first: Sizes, second: Sizes) -> Sizes:
    return {role: first[role] + second[role] for role in ROLES}
