"""Enforces each tenant's limits of requests at once and of tokens a minute, and gives OpenAI's headers for them."""

import asyncio
import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress

from baton.router.cluster.usage_ledger import UsageLedger
from baton.router.errors import ApiError
from baton.router.serving.request import PreparedRequest
from baton.router.serving.request_state import RequestState
from baton.router.tenancy import Caller

STALE_SECONDS = 0.25
"""How long a request waits for news if other routers' requests fill its limit. One of them may just have ended."""


class RateLimited(ApiError):
    def __init__(self, message: str, code: str, headers: dict[str, str]) -> None:
        super().__init__(429, message, code=code)
        self._headers = headers

    @property
    def headers(self) -> dict[str, str]:
        return super().headers | self._headers


class RateLimits:
    def __init__(self, ledger: UsageLedger) -> None:
        self._ledger = ledger
        self._counted_output: dict[RequestState, int] = {}

    async def wait_for_turn(self, caller: Caller, limit: int | None) -> AbstractContextManager[None]:
        """Raises a 429 if the tenant has `limit` requests already. Enter the result at once, to count one more."""
        ledger, tenant = self._ledger, caller.tenant
        if not limit:
            return ledger.counted(tenant)
        with suppress(TimeoutError):
            async with asyncio.timeout(STALE_SECONDS):
                while (running := ledger.running(tenant))[0] < limit <= sum(running):
                    await ledger.changed.wait()
        if sum(ledger.running(tenant)) >= limit:
            message = f"The API key {caller.name!r} may have {limit} requests at once; wait for one to finish."
            raise RateLimited(message, "too_many_requests", self.headers(caller, limit))
        return ledger.counted(tenant)

    def headers(self, caller: Caller, limit: int | None) -> dict[str, str]:
        headers = self._token_headers(caller.tenant, caller.tokens_per_minute) if caller.tokens_per_minute else {}
        if limit:
            remaining = max(0, limit - sum(self._ledger.running(caller.tenant)))
            headers |= {"x-ratelimit-limit-requests": str(limit), "x-ratelimit-remaining-requests": str(remaining)}
        return headers

    def _token_headers(self, tenant: str, limit: int) -> dict[str, str]:
        recent = self._ledger.recent_tokens(tenant)
        return {
            "x-ratelimit-limit-tokens": str(limit),
            "x-ratelimit-remaining-tokens": str(max(0, limit - sum(tokens for _, tokens in recent))),
            "x-ratelimit-reset-tokens": f"{_seconds_until(recent, 0)}s",
        }

    def check_tokens(self, request: PreparedRequest) -> None:
        """Raises a 429 unless the request's prompts fit into what is left of its tenant's tokens for this minute."""
        if not (limit := request.share.tokens_per_minute):
            return
        tenant, needed = request.jobs[0].tenant, request.prompt_tokens
        if needed > limit:
            message = f"The request has {needed} tokens, and this API key may use {limit} a minute; shorten it."
            retry = {"x-should-retry": "false"}
        elif seconds := _seconds_until(self._ledger.recent_tokens(tenant), limit - needed):
            message = f"This API key may use {limit} tokens a minute; try again in {seconds} s."
            retry = {"retry-after": str(seconds)}
        else:
            return
        raise RateLimited(message, "rate_limit_exceeded", self._token_headers(tenant, limit) | retry)

    @contextmanager
    def counting_tokens(self, state: RequestState) -> Iterator[None]:
        """Counts a request's prompts now, and its output as it comes. One that no worker took costs nothing."""
        request, tenant = state.request, state.request.jobs[0].tenant
        if not (request.share.tokens_per_minute or request.share.is_counted):
            yield
            return
        # A request that another router began has been counted there, up to the tokens that it comes with.
        counted = self._counted_output[state] = len(request.jobs[0].generated)
        prompt_tokens = 0 if counted else request.prompt_tokens
        slot = self._ledger.spend(tenant, prompt_tokens)
        try:
            yield
        finally:
            self._count_output(state)
            del self._counted_output[state]
            if not state.is_admitted:
                self._ledger.spend(tenant, -prompt_tokens, slot)

    def count_output(self) -> None:
        for state in self._counted_output:
            self._count_output(state)

    def _count_output(self, state: RequestState) -> None:
        if (new := state.usage().completion_tokens - self._counted_output[state]) > 0:
            self._counted_output[state] += new
            self._ledger.spend(state.request.jobs[0].tenant, new)


def _seconds_until(recent: list[tuple[float, int]], most: int) -> int:
    """Returns after how many seconds no more than `most` of the recent tokens will still count."""
    left, seconds = sum(tokens for _, tokens in recent), 0.0
    for expiry, tokens in recent:
        if left > most:
            left, seconds = left - tokens, expiry
    return math.ceil(seconds)
