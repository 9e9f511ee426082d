"""Posts each pool's desired size to the operator's webhook."""

import httpx

from baton.planner.pools import MetricsOnlyPools, PoolError
from baton.protocol.workers import RoleName
from baton.runtime.startup import StartupError


class Webhook(MetricsOnlyPools):
    def __init__(self, url: str, key: str | None) -> None:
        try:
            self._url = httpx.URL(url)
        except httpx.InvalidURL:
            raise StartupError("--webhook is not like https://host/path; correct it") from None
        self._headers = {b"authorization": b"Bearer " + key.strip().encode(errors="replace")} if key else {}

    async def resize(self, model: str, pool: RoleName, size: int, reason: str) -> None:
        body = {"model": model, "pool": pool, "replicas": size, "reason": reason}
        try:
            async with httpx.AsyncClient(timeout=10) as http:
                reply = await http.post(self._url, json=body, headers=self._headers)
        except httpx.HTTPError as error:  # its text may hold the URL, which may hold a secret
            raise PoolError(f"the webhook could not be reached ({type(error).__name__})") from None
        if not reply.is_success:
            raise PoolError(f"the webhook answered with status {reply.status_code}")
